"""The wrapper around every model call: it truncates the request to the model's limits, and
records time and usage.
"""

from __future__ import annotations

import asyncio
import itertools
import math
import sys
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial

import orjson

from openvlharness.base.errors import RejectedError
from openvlharness.base.text import pluralize
from openvlharness.context import Context, SamplingOptions
from openvlharness.media.video import sample_evenly
from openvlharness.models.server_errors import stated_limit
from openvlharness.models.types import (
    ChatMessage,
    ChatModel,
    ImagePart,
    MessagePart,
    ModelProfile,
    ModelReply,
    ModelRequest,
    TruncatableText,
    WrapperModel,
)
from openvlharness.trajectory.events import ModelCalled, ModelReplied, ModelUsage

TOKENS_PER_MESSAGE = 5  # the role and its delimiters
MIN_IMAGE_PIXELS = 448 * 448
MIN_TRUNCATED_TEXT_LENGTH = 200
PartIndex = tuple[int, int]  # a message's index, and a part's index within that message
MARGIN_TOKENS = 512  # for the tokens that a chat template adds
MAX_REFIT_ATTEMPTS = 5
# The token budget never shrinks a request or a reply below these, or there would be no answer.
MIN_REQUEST_TOKENS = 2048
MIN_REPLY_TOKENS = 1024
INPUT_IMAGE_SHARE = 0.5  # of the window, when further turns will follow
THINKING_ROOM_FACTOR = 4
MAX_THINKING_TOKENS = 65_536


class ManagedModel(WrapperModel):
    """Wraps any chat model to fit each request to its limits, and to record time and usage.

    Limits that the server's errors reveal are remembered for all later calls.
    """

    def __init__(
        self, model: ChatModel, *, context_window: int | None = None, fixed_output: bool = False
    ) -> None:
        """Unless `fixed_output`, a model that spends its whole reply on thinking gets more room."""
        super().__init__(model)
        self.fixed_output = fixed_output
        self._max_output: int | None = None  # the server's own cap, once it has said
        self._learned_limits = {"context_window": context_window} if context_window else {}

    async def profile(self, context: Context) -> ModelProfile:
        profile = await self.model.profile(context)
        return profile.model_copy(update=self._learned_limits) if self._learned_limits else profile

    async def complete(self, request: ModelRequest, context: Context) -> ModelReply:
        profile = await self.profile(context)
        if not profile.supports_images and any(m.image_parts for m in request.messages):
            raise RejectedError(
                f"{self.name} reads only text; name a vision model, or ask without images"
            )
        reply = await self._complete_recorded(request, profile, context)
        is_fixed = self.fixed_output or (context.sampling | request.sampling).max_tokens
        while not (is_fixed or profile.brief) and (used := _spent_on_thinking(reply, profile)):
            profile = await self.profile(context)
            limits = (
                self._max_output,
                (profile.context_window or 0) // 2,
                context.budget.tokens_left,
            )
            room = min(THINKING_ROOM_FACTOR * used, MAX_THINKING_TOKENS, *filter(None, limits))
            if room <= used or context.budget.limit_reached:
                break
            context.note("more_room", f"The model thought for {used:,} tokens; allowing {room:,}")
            self._learned_limits["max_tokens"] = room
            reply = await self._complete_recorded(request, profile, context)
        return reply

    async def _complete_recorded(
        self, request: ModelRequest, profile: ModelProfile, context: Context
    ) -> ModelReply:
        context = context.begin_event(ModelCalled(self.name, request.role))
        started = time.monotonic()
        try:
            reply = await self._complete_fitted(request, context)
        except (Exception, asyncio.CancelledError) as error:
            usage = ModelUsage(calls=1, seconds=time.monotonic() - started)
            cause = str(error) or "stopped"
            context.record(ModelReplied(self.name, request.role, usage, error=cause))
            raise
        usage = replace(reply.usage, calls=1, seconds=time.monotonic() - started)
        context.record(
            ModelReplied(
                self.name,
                request.role,
                usage,
                text=reply.text,
                reasoning=reply.reasoning,
                calls=reply.message.calls,
                finish=reply.finish,
                reported=reply.reported,
            )
        )
        # A server that reports no usage must not make the token cap unreachable.
        sent = reply.request or request
        assumed = 0 if usage.tokens else TokenEstimator(profile).request_tokens(sent)
        context.budget.spend(usage + ModelUsage(input_tokens=assumed))
        return replace(reply, usage=usage)

    async def _complete_fitted(self, request: ModelRequest, context: Context) -> ModelReply:
        """Send a request, shrinking and resending it while the server says that it is too large."""
        ceiling: int | None = None  # set once the server has proved the token estimate too low
        refits = 0
        while True:
            profile = await self.profile(context)
            fitted = await self._fit(request, profile, ceiling, context)
            try:
                reply = await self.model.complete(fitted, context)
            except RejectedError as error:
                if (refits := refits + 1) > MAX_REFIT_ATTEMPTS:
                    raise
                size = TokenEstimator(profile).request_tokens(fitted)
                output = (context.sampling | fitted.sampling).max_tokens or profile.max_tokens
                limit = stated_limit(error, _count_images(fitted), output, size + output)
                if not self._learn_limit(limit, profile):
                    if error.reason != "too_long" or size > (ceiling or size):
                        raise
                    ceiling = int(size * 0.7)
            else:
                _record_truncation(request, fitted, context)
                return replace(reply, request=fitted)

    def _learn_limit(self, limit: dict[str, int], profile: ModelProfile) -> bool:
        """Remember a server's limit if it is below the known one, and return whether it was."""
        if output := limit.get("max_tokens"):
            self._max_output = output
            return True
        lower = {
            k: value for k, value in limit.items() if value < (getattr(profile, k) or math.inf)
        }
        self._learned_limits |= lower
        return bool(lower)

    async def _fit(
        self, request: ModelRequest, profile: ModelProfile, ceiling: int | None, context: Context
    ) -> ModelRequest:
        """Shrink a request to the image limit, token budget, `ceiling` and context window."""
        request = fit_image_limit(request, profile.max_images)
        estimator = TokenEstimator(profile)
        window, tokens_left = profile.context_window, context.budget.tokens_left
        configured = (context.sampling | request.sampling).max_tokens or profile.max_tokens
        output = _reply_room(min(configured, self._max_output or configured), tokens_left, window)
        if output != configured or self._max_output or "max_tokens" in self._learned_limits:
            request = replace(request, sampling=request.sampling | SamplingOptions(output))
        if tokens_left is not None:
            request = fit_token_limit(request, max(tokens_left, MIN_REQUEST_TOKENS), estimator)
        if ceiling is not None:
            request = fit_token_limit(request, ceiling, estimator)
        if window is None:
            return request
        budget = window - output - min(MARGIN_TOKENS, window // 16)
        if request.multi_turn:
            request = _settle_image_size(request, int(INPUT_IMAGE_SHARE * budget), estimator)
        if estimator.request_tokens(request) > budget / 2:  # close enough to need an exact count
            text = request_text(request)
            if true_count := await self.count_tokens(text, context):
                correction = true_count / max(1, estimator.text_tokens(text))
                estimator = TokenEstimator(profile, correction)
        return fit_token_limit(request, budget, estimator)


def _reply_room(wanted: int, tokens_left: int | None, window: int | None) -> int:
    """Lower a reply's token cap to what the question's budget and the context window allow."""
    if tokens_left is not None:
        wanted = min(wanted, max(tokens_left // 2, MIN_REPLY_TOKENS))
    # A small window is better spent on evidence.
    return window // 4 if window is not None and wanted > window // 2 else wanted


def _spent_on_thinking(reply: ModelReply, profile: ModelProfile) -> int:
    """Return the cap that a reply reached before it said anything, or else 0."""
    if reply.finish != "length" or reply.text or reply.message.calls:
        return 0
    return (reply.request and reply.request.sampling.max_tokens) or profile.max_tokens


def _count_images(request: ModelRequest, purpose: str | None = None) -> int:
    return sum(len(m.image_parts) for m in request.messages if purpose in (None, m.purpose))


def _settle_image_size(
    request: ModelRequest, budget: int, estimator: TokenEstimator
) -> ModelRequest:
    """Scale images so that the questions' fit `budget`.

    The size depends on nothing else, so it is the same in every turn, and prompt caches work.
    """
    questions = [m for m in request.messages if m.purpose == "question"]
    images = ChatMessage("user", tuple(part for m in questions for part in m.image_parts))
    inputs = ModelRequest((images,), max_pixels=request.max_pixels)
    for candidate in (inputs, *_downscale_images(inputs)):
        if estimator.request_tokens(candidate) <= budget:
            break
    return replace(request, max_pixels=candidate.max_pixels)


def _record_truncation(request: ModelRequest, fitted: ModelRequest, context: Context) -> None:
    """Record in the trajectory what was cut from a request to make it fit."""
    if fitted.messages == request.messages and fitted.max_pixels == request.max_pixels:
        return
    cuts = []
    if hidden := _count_images(request) - _count_images(fitted):
        cuts.append(f"{pluralize(hidden, 'image')} left out")
    if fitted.max_pixels != request.max_pixels:
        cuts.append("images scaled down")
    if len(request_text(request)) - len(request_text(fitted)) > 100 * hidden:
        cuts.append("text shortened")
    # Without tools, an input that is left out cannot be looked at in any other way.
    lost_input = _count_images(fitted, "question") < _count_images(request, "question")
    record = context.degrade if lost_input and not request.tools else context.note
    record("fitted", f"Fitted the request to the model: {', '.join(cuts) or 'history shortened'}")


@dataclass(frozen=True)
class TokenEstimator:
    """Estimates the token counts of text and requests without a tokenizer."""

    profile: ModelProfile
    correction: float = 1.0
    """A factor for text, calibrated against an exact count where one is known."""

    def request_tokens(self, request: ModelRequest) -> int:
        limits = self.profile.image_limits(request.max_pixels)
        parts = (part for message in request.messages for part in message.image_parts)
        images = sum(self.profile.image_tokens(limits.fit(p.image.size)) for p in parts)
        text = self.text_tokens(request_text(request))
        return images + text + TOKENS_PER_MESSAGE * len(request.messages)

    def text_tokens(self, text: str) -> int:
        # Three bytes per token is conservative for English and fair for digits, code and CJK.
        return round(len(text.encode(errors="replace")) / 3 * self.correction)


def request_text(request: ModelRequest) -> str:
    """Join all the text of a request: tool schemas, messages, captions and tool calls."""
    texts = [orjson.dumps(tool.to_function_schema()).decode() for tool in request.tools]
    for message in request.messages:
        texts += [part if isinstance(part, str) else part.caption for part in message.parts]
        texts += [call.name + call.raw for call in message.calls]
    return "\n".join(texts)


def fit_image_limit(request: ModelRequest, limit: int) -> ModelRequest:
    """Remove images from a request until at most `limit` remain.

    Old tool results go first, then the inputs, last first. The first input and the newest result
    are kept longest. Video frames are subsampled evenly, so that the end of the video is not lost.
    """
    if _count_images(request) <= limit:
        return request
    inputs, old, newest = _image_positions(request.messages)
    by_priority = [*newest[-1:], *inputs[:1], *newest[-2::-1], *inputs[1:], *old[::-1]]
    dropped = set(by_priority[limit:])
    frames = [(m, p) for m, p in inputs if _is_frame(request.messages[m].parts[p])]
    sampled = sample_evenly(range(len(frames)), len(set(frames) - dropped))
    return _remove_images(request, (dropped | set(frames)) - {frames[i] for i in sampled})


def fit_token_limit(request: ModelRequest, budget: int, estimator: TokenEstimator) -> ModelRequest:
    """Truncate a request as little as needed to fit `budget`, or else as much as possible.

    The system prompt and the question are never removed.
    """
    for candidate in _smaller_requests(request, budget):
        if estimator.request_tokens(candidate) <= budget:
            break
    return candidate


def _smaller_requests(request: ModelRequest, budget: int) -> Iterator[ModelRequest]:
    """Yield ever smaller versions of a request, giving up the least useful content first."""
    yield request
    cuts: tuple[Callable[[ModelRequest], Iterator[ModelRequest]], ...] = (
        _drop_stale_updates,
        _drop_old_images,
        _truncate_old_results,
        # One huge result must not cost the history. About three characters make a token.
        partial(_truncate_newest_text, min_length=2 * budget),
        _downscale_images,
        _drop_old_turns,
        _truncate_newest_text,
        _drop_remaining_images,
    )
    for cut in cuts:
        for request in cut(request):  # noqa: B020 - each step continues from the last
            yield request


def _drop_stale_updates(request: ModelRequest) -> Iterator[ModelRequest]:
    stale = [message for message in request.messages if message.purpose == "update"][:-1]
    yield replace(request, messages=tuple(m for m in request.messages if m not in stale))


def _drop_old_images(request: ModelRequest) -> Iterator[ModelRequest]:
    _, old, _ = _image_positions(request.messages)
    for count in range(1, len(old) + 1):
        yield _remove_images(request, old[:count])


def _truncate_old_results(request: ModelRequest) -> Iterator[ModelRequest]:
    messages = list(request.messages)
    for index, message in enumerate(messages[: _last_tool_turn(messages)]):
        if message.is_result and len(message.text) > 2 * MIN_TRUNCATED_TEXT_LENGTH:
            messages[index] = _truncate_message(message, MIN_TRUNCATED_TEXT_LENGTH)
            yield replace(request, messages=tuple(messages))


def _drop_old_turns(request: ModelRequest) -> Iterator[ModelRequest]:
    """Yield the request with more and more of its oldest turns removed.

    Turns are removed whole: a tool call needs its result, and a reasoning item its successor.
    """
    messages = request.messages
    question = max((i for i, m in enumerate(messages) if m.purpose == "question"), default=0)
    pinned = [m for m in messages if m.purpose == "update" or (m.image_parts and not m.is_result)]
    starts = [i for i, m in enumerate(messages) if m.role == "assistant" or m.purpose == "question"]
    for end in starts[1:]:
        # Ending before an earlier question's reply would start the history with the assistant.
        if end >= question or messages[end].role == "user":
            kept = [
                message
                for index, message in enumerate(messages[:end])
                if index < starts[0] or index == question or message in pinned
            ]
            dropped = sum(m.role == "assistant" and m not in kept for m in messages[:end])
            note = f"[Left out, for lack of room: {pluralize(dropped, 'earlier turn')} of yours.]"
            marker = [ChatMessage("user", (note,))] if dropped else []
            yield replace(request, messages=(*kept, *marker, *messages[end:]))


def _downscale_images(request: ModelRequest) -> Iterator[ModelRequest]:
    sizes = [p.image.width * p.image.height for m in request.messages for p in m.image_parts]
    pixels = min(max(sizes, default=0), request.max_pixels or sys.maxsize)
    while pixels > MIN_IMAGE_PIXELS:
        pixels = max(MIN_IMAGE_PIXELS, int(pixels * 0.7))
        yield replace(request, max_pixels=pixels)


def _truncate_newest_text(
    request: ModelRequest, min_length: int = MIN_TRUNCATED_TEXT_LENGTH
) -> Iterator[ModelRequest]:
    length = max(len(message.text) for message in request.messages)
    while (length := int(length * 0.8)) > max(min_length, MIN_TRUNCATED_TEXT_LENGTH):
        messages = tuple(_truncate_message(message, length) for message in request.messages)
        yield replace(request, messages=messages)


def _drop_remaining_images(request: ModelRequest) -> Iterator[ModelRequest]:
    for limit in range(_count_images(request) - 1, 0, -1):
        yield fit_image_limit(request, limit)


def _truncate_message(message: ChatMessage, length: int) -> ChatMessage:
    """Cut the middle out of a message's long evidence, since totals and conclusions come last."""

    def truncate(part: MessagePart) -> MessagePart:
        is_evidence = message.is_result or isinstance(part, TruncatableText)
        if not (isinstance(part, str) and is_evidence and len(part) > length):
            return part
        return f"{part[: length // 2]}\n[cut to fit the context window]\n{part[-length // 2 :]}"

    parts = tuple(map(truncate, message.parts))
    return message if parts == message.parts else replace(message, parts=parts)


def _last_tool_turn(messages: Sequence[ChatMessage]) -> int:
    return max((i for i in range(len(messages)) if _is_tool_turn(messages, i)), default=0)


def _is_tool_turn(messages: Sequence[ChatMessage], index: int) -> bool:
    """Whether the message at `index` is an assistant turn with tool calls or results."""
    has_results = any(message.is_result for message in messages[index + 1 : index + 2])
    return messages[index].role == "assistant" and (has_results or bool(messages[index].calls))


def _is_frame(part: MessagePart) -> bool:
    return isinstance(part, ImagePart) and part.image.original.origin.kind == "frame"


def _image_positions(
    messages: Sequence[ChatMessage],
) -> tuple[list[PartIndex], list[PartIndex], list[PartIndex]]:
    """Locate the images of questions (latest question first), old results and newest results."""
    inputs: list[PartIndex] = []
    old: list[PartIndex] = []
    newest: list[PartIndex] = []
    for index, message in enumerate(messages):
        positions = [(index, i) for i, p in enumerate(message.parts) if isinstance(p, ImagePart)]
        if not message.is_result:
            inputs[:0] = positions
        else:
            newest += positions
        if _is_tool_turn(messages, index) and any(later.image_parts for later in messages[index:]):
            old, newest = old + newest, []
    return inputs, old, newest


def _remove_images(request: ModelRequest, positions: Iterable[PartIndex]) -> ModelRequest:
    """Replace each run of the given images by a note with their handles.

    Frames that were only subsampled leave no note.
    """
    dropped, messages = set(positions), list(request.messages)
    for index in {index for index, _ in dropped}:
        parts: list[MessagePart] = []
        marked = [((index, i) in dropped, part) for i, part in enumerate(messages[index].parts)]
        keeps_frames = any(_is_frame(part) for gone, part in marked if not gone)
        if keeps_frames and not messages[index].is_result:
            marked = [(gone, part) for gone, part in marked if not (gone and _is_frame(part))]
        for removed, run in itertools.groupby(marked, lambda pair: pair[0]):
            group = [part for _, part in run]
            parts += [_removed_images_note(group, bool(request.tools))] if removed else group
        messages[index] = replace(messages[index], parts=tuple(parts))
    return replace(request, messages=tuple(messages))


def _removed_images_note(removed: Sequence[MessagePart], has_tools: bool) -> str:
    handles = [part.handle or "an image" for part in removed if isinstance(part, ImagePart)]
    names = ", ".join(handles) if len(handles) <= 4 else f"{handles[0]} to {handles[-1]}"
    usable = " Tools still work on them by id." if has_tools else ""
    return f"[Not shown, for lack of room: {names}.{usable}]"
