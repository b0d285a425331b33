"""The wrapper around every model call: it truncates the request to the model's limits, and
records time and usage.
"""

from __future__ import annotations

import asyncio
import itertools
import math
import time
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

import orjson

from openvlharness.base.errors import RejectedError
from openvlharness.base.text import pluralize
from openvlharness.context import Context, SamplingOptions
from openvlharness.media.video import sample_evenly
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
PartIndex = tuple[int, int]  # of a part: its message's index, and its own


@dataclass(frozen=True)
class TokenEstimator:
    """Token counts without a tokenizer. `density` corrects them where a true count is known."""

    profile: ModelProfile
    correction: float = 1.0

    def request_tokens(self, request: ModelRequest) -> int:
        limits = self.profile.image_limits(request.max_pixels)
        pictures = (picture for message in request.messages for picture in message.image_parts)
        images = sum(self.profile.image_tokens(limits.fit(p.image.size)) for p in pictures)
        return (
            images
            + self.text_tokens(request_text(request))
            + TOKENS_PER_MESSAGE * len(request.messages)
        )

    def text_tokens(self, text: str) -> int:
        # Three bytes a token is cautious for English and about right for digits, code and CJK.
        return round(len(text.encode(errors="replace")) / 3 * self.correction)


def request_text(request: ModelRequest) -> str:
    texts = [orjson.dumps(tool.to_function_schema()).decode() for tool in request.tools]
    for message in request.messages:
        texts += [part if isinstance(part, str) else part.caption for part in message.parts]
        texts += [call.name + call.raw for call in message.calls]
    return "\n".join(texts)


def fit_image_limit(request: ModelRequest, cap: int) -> ModelRequest:
    """Old results go first, then inputs from the last. One input and the newest result stay.

    A video's frames are thinned evenly, so that its end is not lost.
    """
    if sum(len(message.image_parts) for message in request.messages) <= cap:
        return request
    asked, old, newest = _image_positions(request.messages)
    by_worth = [*newest[-1:], *asked[:1], *newest[-2::-1], *asked[1:], *old[::-1]]
    gone = set(by_worth[cap:])
    frames = [(m, p) for m, p in asked if _is_frame(request.messages[m].parts[p])]
    staying = sample_evenly(range(len(frames)), len(set(frames) - gone))
    return _remove_images(request, (gone | set(frames)) - {frames[i] for i in staying})


def fit_token_limit(request: ModelRequest, budget: int, estimator: TokenEstimator) -> ModelRequest:
    """The least cut that fits `budget`, or else the deepest. The system text and question stay."""
    for candidate in _smaller_requests(request):
        if estimator.request_tokens(candidate) <= budget:
            break
    return candidate


def _smaller_requests(request: ModelRequest) -> Iterator[ModelRequest]:
    yield request
    for cut in (
        _drop_stale_updates,
        _drop_old_images,
        _truncate_old_results,
        _drop_old_turns,
        _downscale_images,
        _truncate_newest_text,
        _drop_remaining_images,
    ):
        for request in cut(request):  # noqa: B020 - each cut goes on from the last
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
    """Whole turns only: a call needs its result, and a reasoning item its successor."""
    messages = request.messages
    question = max((i for i, m in enumerate(messages) if m.purpose == "question"), default=0)
    pinned = [m for m in messages if m.purpose == "update" or (m.image_parts and not m.is_result)]
    starts = [i for i, m in enumerate(messages) if m.role == "assistant" or m.purpose == "question"]
    for end in starts[1:]:
        # Stopping before an earlier question's reply would open the history with the assistant.
        if end >= question or messages[end].role == "user":
            kept = (
                message
                for index, message in enumerate(messages)
                if not starts[0] <= index < end or index == question or message in pinned
            )
            yield replace(request, messages=tuple(kept))


def _downscale_images(request: ModelRequest) -> Iterator[ModelRequest]:
    sizes = [p.image.width * p.image.height for m in request.messages for p in m.image_parts]
    pixels = max(sizes, default=0)
    while pixels > MIN_IMAGE_PIXELS:
        pixels = max(MIN_IMAGE_PIXELS, int(pixels * 0.7))
        yield replace(request, max_pixels=pixels)


def _truncate_newest_text(request: ModelRequest) -> Iterator[ModelRequest]:
    length = max(len(message.text) for message in request.messages)
    while (length := int(length * 0.8)) > MIN_TRUNCATED_TEXT_LENGTH:
        yield replace(
            request, messages=tuple(_truncate_message(m, length) for m in request.messages)
        )


def _drop_remaining_images(request: ModelRequest) -> Iterator[ModelRequest]:
    for cap in range(sum(len(message.image_parts) for message in request.messages) - 1, 0, -1):
        yield fit_image_limit(request, cap)


def _truncate_message(message: ChatMessage, length: int) -> ChatMessage:
    """The start and the end stay: totals and conclusions come last."""

    def short(part: MessagePart) -> MessagePart:
        is_evidence = message.is_result or isinstance(part, TruncatableText)
        if not (isinstance(part, str) and is_evidence and len(part) > length):
            return part
        return f"{part[: length // 2]}\n[cut to fit the context window]\n{part[-length // 2 :]}"

    parts = tuple(map(short, message.parts))
    return message if parts == message.parts else replace(message, parts=parts)


def _last_tool_turn(messages: Sequence[ChatMessage]) -> int:
    return max((i for i in range(len(messages)) if _is_tool_turn(messages, i)), default=0)


def _is_tool_turn(messages: Sequence[ChatMessage], index: int) -> bool:
    """Whether this is a turn of the assistant's that has results."""
    has_results = any(message.is_result for message in messages[index + 1 : index + 2])
    return messages[index].role == "assistant" and (has_results or bool(messages[index].calls))


def _is_frame(part: MessagePart) -> bool:
    return isinstance(part, ImagePart) and part.image.original.origin.kind == "frame"


def _image_positions(
    messages: Sequence[ChatMessage],
) -> tuple[list[PartIndex], list[PartIndex], list[PartIndex]]:
    """Where the pictures are: the questions' (the latest question first), old results, newest."""
    asked: list[PartIndex] = []
    old: list[PartIndex] = []
    newest: list[PartIndex] = []
    for index, message in enumerate(messages):
        places = [(index, i) for i, part in enumerate(message.parts) if isinstance(part, ImagePart)]
        if not message.is_result:
            asked[:0] = places
        else:
            newest += places
        if _is_tool_turn(messages, index) and any(later.image_parts for later in messages[index:]):
            old, newest = old + newest, []
    return asked, old, newest


def _remove_images(request: ModelRequest, places: Iterable[PartIndex]) -> ModelRequest:
    """Each run of removed pictures leaves a note with their handles. Thinned frames leave none."""
    gone, messages = set(places), list(request.messages)
    for index in {index for index, _ in gone}:
        parts: list[MessagePart] = []
        marked = [((index, i) in gone, part) for i, part in enumerate(messages[index].parts)]
        if not messages[index].is_result and any(_is_frame(p) for out, p in marked if not out):
            marked = [(out, part) for out, part in marked if not (out and _is_frame(part))]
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


MARGIN_TOKENS = 512  # for what a chat template adds
MAX_REFIT_ATTEMPTS = 5
# A cap on tokens squeezes a request and its reply no further, or there would be no answer at all.
MIN_REQUEST_TOKENS = 2048
MIN_REPLY_TOKENS = 1024


class ManagedModel(WrapperModel):
    """Wraps any model. Caps that a server's refusals reveal are kept for all later calls."""

    def __init__(self, model: ChatModel, *, context_window: int | None = None) -> None:
        super().__init__(model)
        self._learned_limits: dict[str, int] = (
            {"context_window": context_window} if context_window else {}
        )

    async def profile(self, context: Context) -> ModelProfile:
        profile = await self.model.profile(context)
        return profile.model_copy(update=self._learned_limits) if self._learned_limits else profile

    async def complete(self, request: ModelRequest, context: Context) -> ModelReply:
        profile = await self.profile(context)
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
        assumed = (
            0 if usage.tokens else TokenEstimator(profile).request_tokens(reply.request or request)
        )
        context.budget.spend(usage + ModelUsage(input_tokens=assumed))
        return replace(reply, usage=usage)

    async def _complete_fitted(self, request: ModelRequest, context: Context) -> ModelReply:
        ceiling: int | None = None  # set once the server has proved our estimate too low
        refits = 0
        while True:
            profile = await self.profile(context)
            fitted = await self._fit(request, profile, ceiling, context)
            try:
                reply = await self.model.complete(fitted, context)
            except RejectedError as error:
                if (refits := refits + 1) > MAX_REFIT_ATTEMPTS:
                    raise
                if not self._learn_limit(error, profile):
                    size = TokenEstimator(profile).request_tokens(fitted)
                    if error.reason != "too_long" or size > (ceiling or size):
                        raise
                    ceiling = int(size * 0.7)
            else:
                _record_truncation(request, fitted, context)
                return replace(reply, request=fitted)

    def _learn_limit(self, error: RejectedError, profile: ModelProfile) -> bool:
        """Whether the refusal names a cap that is tighter than the one in `profile`."""
        cap = {"too_long": "context_window", "too_many_images": "max_images"}.get(error.reason)
        if not (cap and error.limit) or error.limit >= (getattr(profile, cap) or math.inf):
            return False
        self._learned_limits[cap] = error.limit
        return True

    async def _fit(
        self, request: ModelRequest, profile: ModelProfile, ceiling: int | None, context: Context
    ) -> ModelRequest:
        request = fit_image_limit(request, profile.max_images)
        estimator = TokenEstimator(profile)
        output = (context.sampling | request.sampling).max_tokens or profile.max_tokens
        if (left := context.budget.tokens_left) is not None:
            if output > (affordable := max(left // 2, MIN_REPLY_TOKENS)):
                output = affordable
                request = replace(request, sampling=request.sampling | SamplingOptions(output))
            request = fit_token_limit(request, max(left, MIN_REQUEST_TOKENS), estimator)
        if ceiling is not None:
            request = fit_token_limit(request, ceiling, estimator)
        if (window := profile.context_window) is None:
            return request
        if output > window // 2:  # a small window is better spent on evidence
            output = window // 4
            request = replace(request, sampling=request.sampling | SamplingOptions(output))
        budget = window - output - min(MARGIN_TOKENS, window // 16)
        if (
            estimator.request_tokens(request) > budget / 2
        ):  # close enough for a true count to matter
            text = request_text(request)
            if true_count := await self.count_tokens(text, context):
                estimator = TokenEstimator(
                    profile, true_count / max(1, estimator.text_tokens(text))
                )
        return fit_token_limit(request, budget, estimator)


def _record_truncation(request: ModelRequest, fitted: ModelRequest, context: Context) -> None:
    if fitted.messages == request.messages and fitted.max_pixels == request.max_pixels:
        return

    def pictures(of: ModelRequest, purpose: str | None = None) -> int:
        return sum(len(m.image_parts) for m in of.messages if purpose in (None, m.purpose))

    cuts = []
    if hidden := pictures(request) - pictures(fitted):
        cuts.append(f"{pluralize(hidden, 'image')} left out")
    if fitted.max_pixels != request.max_pixels:
        cuts.append("images scaled down")
    if len(request_text(request)) - len(request_text(fitted)) > 100 * hidden:
        cuts.append("text shortened")
    # Without tools, an input that is left out cannot be looked at in any other way.
    unseen = not request.tools and pictures(fitted, "question") < pictures(request, "question")
    record = context.degrade if unseen else context.note
    record("fitted", f"Fitted the request to the model: {', '.join(cuts) or 'history shortened'}")
