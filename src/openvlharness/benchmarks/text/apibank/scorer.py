"""Judging a call: by replay on the upstream classes, or else approximately by its arguments."""

from __future__ import annotations

import asyncio
import json
from collections import Counter
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress

from openvlharness.base.errors import InputError, OvlError
from openvlharness.base.text import Json, one_line
from openvlharness.benchmarks.resources import Resources, UnjudgedError
from openvlharness.benchmarks.rows import Row, required
from openvlharness.benchmarks.scoring import Attempt, Grade, Graded, Scorer, Scores
from openvlharness.benchmarks.text.apibank import guest
from openvlharness.benchmarks.text.apibank.approximate import difference
from openvlharness.benchmarks.text.apibank.calls import ApiCall, CallFormat, typed
from openvlharness.benchmarks.text.apibank.recordings import PACKAGES, SEARCHER, Checkout
from openvlharness.benchmarks.text.apibank.searcher import Searcher, keywords_of, names_in
from openvlharness.benchmarks.text.confined import run_script
from openvlharness.benchmarks.text.task import structured

REPLAY_SECONDS = 20
NO_REPLAY = "arguments_since_replay_failed"  # as when a class imports a package that is not here
Searchers = Callable[[int, Resources], Awaitable[Searcher]]
Verdict = tuple[str, str]
"""How the call was judged, and what is wrong with it, if anything."""


def recorded_call(row: Row) -> ApiCall:
    return ApiCall(required(row, "api_name"), structured(row, "param_dict", dict))


class CallScorer(Scorer):
    """With no `searchers`, a search must have the recorded keywords."""

    id = "CallScorer"

    def __init__(self, checkout: Checkout | None, searchers: Searchers | None) -> None:
        self._checkout = checkout
        self._searchers = searchers
        self.runs_code = checkout is not None
        self.metric = "accuracy" if checkout else "approximate accuracy (arguments, no replay)"

    async def grade(self, row: Row, attempt: Attempt, resources: Resources) -> Grade:
        gold = recorded_call(row)
        if (call := CallFormat().read(attempt.text)) is None:
            return Grade(0.0, f"The reply has no call that parses. The next one is {gold}")
        if call.name != gold.name:
            method, problem = "name", f"it should call {gold.name}"
        else:
            method, problem = await self._verdict(row, call, gold, resources)
        why = f"Wrong: {problem}. The recorded call is {gold}" if problem else "The call is right."
        return Grade(float(not problem), why, str(call), {"judged_by": method})

    def summarise(self, graded: Sequence[Graded]) -> Scores:
        methods = Counter(item.grade.details.get("judged_by", "no_call") for item in graded)
        metrics: Json = {"judged_by": dict(methods)}
        if methods[NO_REPLAY]:
            metrics["approximated_rows"] = methods[NO_REPLAY]
        return Scores(super().summarise(graded).score, metrics)

    async def _verdict(
        self, row: Row, call: ApiCall, gold: ApiCall, resources: Resources
    ) -> Verdict:
        if (level := {"1": 1, "2": 2, "3": 3}.get(row.text("level"))) is None:
            raise InputError(f"row {row.id}: 'level' must be 1, 2 or 3")
        declared = row.cell("input_parameters") or {name: {} for name in gold.arguments}
        try:
            given = typed(call.arguments, declared)
        except ValueError as error:
            return "arguments", str(error)
        if gold.name == SEARCHER:
            return await self._search(row, level, given, resources)
        recorded = gold.arguments
        with suppress(ValueError):
            recorded = typed(recorded, declared)
        differs = difference(gold.name, level, given, recorded)
        if self._checkout is None:
            return "arguments", differs
        match await _replay(self._checkout, row, level, ApiCall(gold.name, given), resources):
            case ("right", _):
                return "replay", ""
            case ("wrong", str(outcome)):
                return "replay", f"{differs or 'its result differs'} (it gave {one_line(outcome)})"
        return NO_REPLAY, differs

    async def _search(self, row: Row, level: int, given: Json, resources: Resources) -> Verdict:
        keywords, wanted = keywords_of(given), names_in(structured(row, "result", dict))
        if keywords == keywords_of(row.cell("param_dict")):
            return "keywords", ""
        if self._searchers is None or not keywords:
            return "keywords", "the keywords are not the recorded ones"
        try:
            found = await (await self._searchers(level, resources)).search(keywords)
        except OvlError as error:
            way_out = "--set toolsearcher_scorer=keyword needs no model"
            raise UnjudgedError(f"no search could run ({way_out}): {error}") from None
        problem = f"the search finds {', '.join(found)}, not {', '.join(wanted)}"
        return "search", "" if found == wanted else problem


async def _replay(
    checkout: Checkout, row: Row, level: int, call: ApiCall, resources: Resources
) -> object:
    files, packages = await asyncio.to_thread(lambda: (checkout.files, checkout.classes))
    classes = packages["apis"] | packages[PACKAGES[level]]
    calls = []
    for line in structured(row, "history", list):
        if (name := line.get("api_name")) != SEARCHER and name in classes:
            with suppress(ValueError):
                declared = classes[name].description["input_parameters"]
                calls.append((name, typed(line.get("param_dict") or {}, declared)))
    request = {
        "files": files,
        "modules": {name: each.module for name, each in classes.items()},
        "calls": json.dumps([*calls, (call.name, call.arguments)]),
        "gold": json.dumps(structured(row, "result", dict)),
    }
    ending = await run_script(guest, request, REPLAY_SECONDS, resources)
    return ("wrong", f"no result: {ending.cause}") if ending.failure else ending.report
