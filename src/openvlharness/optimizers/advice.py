"""Model calls that are not rollouts: reflection, and the probes and ratings of some methods."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

from pydantic import TypeAdapter

from openvlharness.agents.prediction import without_asides
from openvlharness.base.errors import OvlError, RejectedError, UnavailableError
from openvlharness.base.json_text import json_hash
from openvlharness.base.redact import redact_locations
from openvlharness.base.tasks import for_each
from openvlharness.base.text import Json
from openvlharness.context import Context, Sampling
from openvlharness.evaluation.results import Spending, spending
from openvlharness.models.messages import Message, Part, Picture, Request
from openvlharness.models.model import Model
from openvlharness.optimizers.bill import Bill, Kind
from openvlharness.optimizers.memo import Memo
from openvlharness.optimizers.rollouts import TRIES, timeless
from openvlharness.optimizers.seeds import LogicalSeeds
from openvlharness.trajectory.events import Noted
from openvlharness.trajectory.record import bodies

REFLECTION_TOKENS = 48000
FEWEST_TOKENS = 16  # the Responses API refuses a lower cap
KEPT_NOTES = ("fitted", "no_pictures", "cut_off")
NO_PICTURES = "The model refuses images, so it is sent the text alone"
_SPENDING = TypeAdapter(Spending)


class AdviserError(OvlError):
    """The model cannot be used at all, so further rollouts would be wasted."""


@dataclass(frozen=True)
class Ask:
    """`purpose` names the step of the method. A reply that is cut off counts only if `partial`."""

    purpose: str
    parts: Sequence[Part]
    temperature: float = 1.0
    max_tokens: int | None = None
    system: str = ""
    partial: bool = False

    @property
    def content(self) -> list[str]:
        """Each picture as its id."""
        parts = (f"[image {p.image.id}]" if isinstance(p, Picture) else p for p in self.parts)
        return [str(part) for part in (self.system, *parts) if part]


@dataclass(frozen=True)
class Adviser:
    """`title` is what messages call it. The `sampling`'s `max_tokens` is the most it can write."""

    model: Model
    kind: Kind
    title: str
    sampling: Sampling


class Counsel:
    """An adviser during one search. Replies are kept, so that a resumed search asks nothing twice.

    A request that cannot be served, such as one that is too long, gets an empty reply.
    """

    def __init__(
        self, adviser: Adviser, memo: Memo, seeds: LogicalSeeds, bill: Bill, at_once: int
    ) -> None:
        self._adviser = adviser
        self._memo = memo
        self._seeds = seeds
        self._bill = bill
        self._at_once = at_once
        self._has_replied = False
        self._sees = True
        self.calls = 0
        self.empty = 0
        self.notes: dict[str, None] = {}

    async def replies(self, asks: Sequence[Ask]) -> list[str]:
        hashes = [json_hash(ask.content) for ask in asks]
        seeds = [
            self._seeds.next(self._adviser.kind, digest, ask.purpose)
            for digest, ask in zip(hashes, asks, strict=True)
        ]
        lines: dict[int, Json] = {}

        async def obtain(index: int) -> None:
            key = json_hash([hashes[index], seeds[index]])[:32]
            if not (known := self._memo.get(key)):
                line = await self._reply(asks[index], seeds[index])
                self._memo.add(self.calls + index, key, line)
                known = self._memo.get(key)
            lines[index] = known[-1]
            self._bill.add(self._adviser.kind, _SPENDING.validate_python(known[-1]["usage"]))

        await for_each(range(len(asks)), obtain, self._at_once)
        # What is learnt counts from the next batch on, so that timing changes no request.
        for _, line in sorted(lines.items()):
            self.notes |= dict.fromkeys(line["notes"])
            self._has_replied |= line["error"] is None
            self.empty += not line["reply"]
        self._sees, self.calls = NO_PICTURES not in self.notes, self.calls + len(asks)
        return [lines[index]["reply"] for index in range(len(asks))]

    async def _reply(self, ask: Ask, seed: int) -> Json:
        context, reply, error = Context(), "", None
        try:
            reply = await self._text(ask, seed, context)
        except UnavailableError as cause:
            said = str(cause).replace("services.models.reflection.key", "REFLECTION_MODEL_API_KEY")
            raise AdviserError(f"{self._adviser.title} is unavailable: {said}") from None
        except RejectedError as cause:
            if cause.why != "refused" and not (cause.why == "too_long" and self._has_replied):
                raise AdviserError(f"{self._adviser.title} cannot be used: {cause}") from None
            error = redact_locations(str(cause))
        notes = [note.text for note in bodies(context.trajectory, Noted) if note.kind in KEPT_NOTES]
        return {
            "purpose": ask.purpose,
            "request": ask.content if self._adviser.kind == "reflection" else None,
            "request_seed": seed,
            "reply": reply,
            "error": error,
            "notes": notes,
            "usage": timeless(spending(context.trajectory)),
        }

    async def _text(self, ask: Ask, seed: int, context: Context) -> str:
        if ask.max_tokens and (await self._adviser.model.profile(context)).adapter == "responses":
            ask = replace(ask, max_tokens=max(ask.max_tokens, FEWEST_TOKENS))
        blind = replace(ask, parts=[part for part in ask.parts if isinstance(part, str)])
        tries = [ask if self._sees else blind] * (TRIES - 1) + [blind]
        while True:
            try:
                reply = await self._adviser.model.complete(self._request(tries[0], seed), context)
            except RejectedError as error:
                del tries[0]
                if error.why in ("too_long", "refused") or not tries:
                    raise
                continue
            if self._sees and len(tries[0].parts) < len(ask.parts):
                context.note("no_pictures", NO_PICTURES)
            if reply.finish == "length" and not ask.partial:
                context.note("cut_off", "A reply was cut off at max_tokens, and is not used")
                return ""
            return "" if reply.finish == "refused" else without_asides(reply.text)

    def _request(self, ask: Ask, seed: int) -> Request:
        sampling = self._adviser.sampling
        if ask.max_tokens:  # thinking would use up a small cap
            most = min(ask.max_tokens, sampling.max_tokens or ask.max_tokens)
            sampling |= Sampling(most, enable_thinking=False)
        system = [Message("system", (ask.system,))] if ask.system else []
        messages = (*system, Message("user", tuple(ask.parts), purpose="question"))
        sampling |= Sampling(temperature=ask.temperature)
        return Request(messages, role=ask.purpose, sampling=sampling, seed=seed)
