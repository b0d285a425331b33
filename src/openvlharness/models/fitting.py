"""Making a request fit a model's caps. Only the request changes: memory and record keep it all."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

import orjson

from openvlharness.media.video.clip import spread
from openvlharness.models.messages import Excerpt, Message, Part, Picture, Request
from openvlharness.models.profile import Profile

MESSAGE_TOKENS = 5  # the role and its delimiters
SMALLEST_IMAGE_PIXELS = 448 * 448
KEPT_OF_OLD_TEXT = 200
Place = tuple[int, int]  # of a part: its message's index, and its own


@dataclass(frozen=True)
class Estimator:
    """Token counts without a tokenizer. `density` corrects them where a true count is known."""

    profile: Profile
    density: float = 1.0

    def request(self, request: Request) -> int:
        limits = self.profile.image_limits(request.max_pixels)
        pictures = (picture for message in request.messages for picture in message.pictures)
        images = sum(self.profile.image_tokens(limits.fit(p.image.size)) for p in pictures)
        return images + self.text(text_of(request)) + MESSAGE_TOKENS * len(request.messages)

    def text(self, text: str) -> int:
        # Three bytes a token is cautious for English and about right for digits, code and CJK.
        return round(len(text.encode(errors="replace")) / 3 * self.density)


def text_of(request: Request) -> str:
    texts = [orjson.dumps(tool.function()).decode() for tool in request.tools]
    for message in request.messages:
        texts += [part if isinstance(part, str) else part.caption for part in message.parts]
        texts += [call.name + call.raw for call in message.calls]
    return "\n".join(texts)


def within_image_cap(request: Request, cap: int) -> Request:
    """Old results go first, then inputs from the last. One input and the newest result stay.

    A video's frames are thinned evenly, so that its end is not lost.
    """
    if sum(len(message.pictures) for message in request.messages) <= cap:
        return request
    asked, old, newest = _pictures(request.messages)
    by_worth = [*newest[-1:], *asked[:1], *newest[-2::-1], *asked[1:], *old[::-1]]
    gone = set(by_worth[cap:])
    frames = [(m, p) for m, p in asked if _is_frame(request.messages[m].parts[p])]
    staying = spread(range(len(frames)), len(set(frames) - gone))
    return _without_pictures(request, (gone | set(frames)) - {frames[i] for i in staying})


def within_tokens(request: Request, budget: int, estimator: Estimator) -> Request:
    """The least cut that fits `budget`, or else the deepest. The system text and question stay."""
    for candidate in _ever_smaller(request):
        if estimator.request(candidate) <= budget:
            break
    return candidate


def _ever_smaller(request: Request) -> Iterator[Request]:
    yield request
    for cut in (
        _stale_updates,
        _old_pictures,
        _old_text,
        _old_turns,
        _picture_sizes,
        _newest_text,
        _later_pictures,
    ):
        for request in cut(request):  # noqa: B020 - each cut goes on from the last
            yield request


def _stale_updates(request: Request) -> Iterator[Request]:
    stale = [message for message in request.messages if message.purpose == "update"][:-1]
    yield replace(request, messages=tuple(m for m in request.messages if m not in stale))


def _old_pictures(request: Request) -> Iterator[Request]:
    _, old, _ = _pictures(request.messages)
    for count in range(1, len(old) + 1):
        yield _without_pictures(request, old[:count])


def _old_text(request: Request) -> Iterator[Request]:
    messages = list(request.messages)
    for index, message in enumerate(messages[: _last_reply(messages)]):
        if message.is_result and len(message.text) > 2 * KEPT_OF_OLD_TEXT:
            messages[index] = _shortened(message, KEPT_OF_OLD_TEXT)
            yield replace(request, messages=tuple(messages))


def _old_turns(request: Request) -> Iterator[Request]:
    """Whole turns only: a call needs its result, and a reasoning item its successor."""
    messages = request.messages
    question = max((i for i, m in enumerate(messages) if m.purpose == "question"), default=0)
    pinned = [m for m in messages if m.purpose == "update" or (m.pictures and not m.is_result)]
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


def _picture_sizes(request: Request) -> Iterator[Request]:
    sizes = [p.image.width * p.image.height for m in request.messages for p in m.pictures]
    pixels = max(sizes, default=0)
    while pixels > SMALLEST_IMAGE_PIXELS:
        pixels = max(SMALLEST_IMAGE_PIXELS, int(pixels * 0.7))
        yield replace(request, max_pixels=pixels)


def _newest_text(request: Request) -> Iterator[Request]:
    length = max(len(message.text) for message in request.messages)
    while (length := int(length * 0.8)) > KEPT_OF_OLD_TEXT:
        yield replace(request, messages=tuple(_shortened(m, length) for m in request.messages))


def _later_pictures(request: Request) -> Iterator[Request]:
    for cap in range(sum(len(message.pictures) for message in request.messages) - 1, 0, -1):
        yield within_image_cap(request, cap)


def _shortened(message: Message, length: int) -> Message:
    """The start and the end stay: totals and conclusions come last."""

    def short(part: Part) -> Part:
        is_evidence = message.is_result or isinstance(part, Excerpt)
        if not (isinstance(part, str) and is_evidence and len(part) > length):
            return part
        return f"{part[: length // 2]}\n[cut to fit the context window]\n{part[-length // 2 :]}"

    parts = tuple(map(short, message.parts))
    return message if parts == message.parts else replace(message, parts=parts)


def _last_reply(messages: Sequence[Message]) -> int:
    return max((i for i in range(len(messages)) if _acts(messages, i)), default=0)


def _acts(messages: Sequence[Message], index: int) -> bool:
    """Whether this is a turn of the assistant's that has results."""
    has_results = any(message.is_result for message in messages[index + 1 : index + 2])
    return messages[index].role == "assistant" and (has_results or bool(messages[index].calls))


def _is_frame(part: Part) -> bool:
    return isinstance(part, Picture) and part.image.original.origin.kind == "frame"


def _pictures(messages: Sequence[Message]) -> tuple[list[Place], list[Place], list[Place]]:
    """Where the pictures are: the questions' (the latest question first), old results, newest."""
    asked: list[Place] = []
    old: list[Place] = []
    newest: list[Place] = []
    for index, message in enumerate(messages):
        places = [(index, i) for i, part in enumerate(message.parts) if isinstance(part, Picture)]
        if not message.is_result:
            asked[:0] = places
        else:
            newest += places
        if _acts(messages, index) and any(later.pictures for later in messages[index:]):
            old, newest = old + newest, []
    return asked, old, newest


def _without_pictures(request: Request, places: Iterable[Place]) -> Request:
    """Each run of removed pictures leaves a note with their handles. Thinned frames leave none."""
    gone, messages = set(places), list(request.messages)
    for index in {index for index, _ in gone}:
        parts: list[Part] = []
        marked = [((index, i) in gone, part) for i, part in enumerate(messages[index].parts)]
        if not messages[index].is_result and any(_is_frame(p) for out, p in marked if not out):
            marked = [(out, part) for out, part in marked if not (out and _is_frame(part))]
        for removed, run in itertools.groupby(marked, lambda pair: pair[0]):
            group = [part for _, part in run]
            parts += [_note(group, bool(request.tools))] if removed else group
        messages[index] = replace(messages[index], parts=tuple(parts))
    return replace(request, messages=tuple(messages))


def _note(removed: Sequence[Part], has_tools: bool) -> str:
    handles = [part.handle or "an image" for part in removed if isinstance(part, Picture)]
    names = ", ".join(handles) if len(handles) <= 4 else f"{handles[0]} to {handles[-1]}"
    usable = " Tools still work on them by id." if has_tools else ""
    return f"[Not shown, for lack of room: {names}.{usable}]"
