"""Checking a model's own answer against the evidence that its tools gathered.

The guided strategy's solvers answer the question again from that evidence, with no model. If they
reach the same answer, the model's gets their basis and sources.
"""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import replace

from openvlharness.agents.guided.documents import DocumentHandler
from openvlharness.agents.guided.plan import PresumptionPlan, parse_plan
from openvlharness.agents.guided.plan_runner import run_plan
from openvlharness.agents.guided.query import Query
from openvlharness.agents.guided.recordings import answer_from_speech, spoken_sentences
from openvlharness.agents.guided.session import ToolSession, resolve_scope
from openvlharness.agents.strategy import ConversationState
from openvlharness.base.dates import parse_date
from openvlharness.base.errors import ToolError
from openvlharness.base.quantities import parse_quantity
from openvlharness.base.text import singularize
from openvlharness.media.detections import Detections
from openvlharness.media.document import DocumentPage
from openvlharness.media.sound import SpeechTranscript
from openvlharness.models.types import ImagePart
from openvlharness.trajectory.events import Trajectory
from openvlharness.trajectory.sources import DerivedAnswer


class StoredSearches(ToolSession):
    """A tool session that never runs the detector, and only looks up its results in memory."""

    async def detect(
        self, phrases: Sequence[str], part: ImagePart, conditions: Sequence[str] = ()
    ) -> list[Detections] | None:
        stored = {}
        for binding in self.state.context.memory.values:
            if isinstance(found := binding.value, Detections) and found.image == part.image:
                asked = binding.arguments.get("conditions") or ()
                key = singularize(str(binding.arguments.get("query")).lower()), *asked
                # Boxes that the model drew or chose are its own word.
                stored[key] = None if found.edited else found
        searches = [stored.get((singularize(phrase), *conditions)) for phrase in phrases]
        # An absence is not checked here, since confirming one takes a model call.
        return [each for each in searches if each] if all(searches) else None


async def check_answer(state: ConversationState, question: str, text: str) -> DerivedAnswer | None:
    """Return `text` with a basis and sources, if code derives the same from the evidence."""
    # The solvers' own lookups are not steps of the model's work, so they are not recorded.
    quiet = replace(state, context=replace(state.context, trajectory=Trajectory()))
    scope = resolve_scope(question, [m.image_parts for m in state.messages if m.image_parts])
    query, session = Query.parse(scope.question, scope.images), StoredSearches(quiet)
    derived = None
    for binding in state.context.memory.values:
        if isinstance(binding.value, SpeechTranscript):
            derived = answer_from_speech(question, spoken_sentences(binding.value))
    if derived or not query.images or query.has_context:
        return _if_agreed(derived, text)
    if (plan := parse_plan(query.sentence)) and not isinstance(plan, PresumptionPlan):
        derived = await run_plan(session, plan, query.images)
    if derived is None and _has_read(state, query):
        try:
            derived = await DocumentHandler(session, query).checked_answer()
        except ToolError:
            return None
    return _if_agreed(derived, text)


def _if_agreed(derived: DerivedAnswer | None, text: str) -> DerivedAnswer | None:
    is_checked = derived and derived.basis in ("measured", "quoted")
    return replace(derived, text=text) if derived and is_checked and _agree(derived, text) else None


def _has_read(state: ConversationState, query: Query) -> bool:
    """Whether the question's text has been read already, so that checking starts no OCR."""
    bindings = list(state.context.memory.values)
    read = {each.value.image.original for each in bindings if isinstance(each.value, DocumentPage)}
    is_searched = any(each.name.startswith("search_result") for each in bindings)
    return is_searched or read.issuperset(part.image for part in query.images)


def _agree(derived: DerivedAnswer, text: str) -> bool:
    """Whether an answer states the derived value and nothing else, in any usual spelling."""
    ours, theirs = derived.text, text.strip().removesuffix(".")
    if (first := parse_date(ours)) and (second := parse_date(theirs)):
        return len(first.readings) == 1 and first.readings == second.readings
    if (one := parse_quantity(ours)) and (other := parse_quantity(theirs)):
        has_same_unit = one.unit == other.unit or None in (one.unit, other.unit)
        return has_same_unit and one.exact is not None and one.exact == other.exact
    return bool(words := _words(ours)) and words == _words(theirs)


def _words(text: str) -> list[str]:
    words = re.findall(r"-?\d[\d.,]*\d|-?\d|[^\W\d]+", text.casefold())
    return [word for word in words if word not in ("a", "an", "the")]
