"""The task `toolhop`."""

from __future__ import annotations

import os
from collections.abc import Sequence

from openvlharness.agents.question import Question
from openvlharness.base.errors import ConfigError, InputError
from openvlharness.base.text import Json
from openvlharness.benchmarks.resources import Resources
from openvlharness.benchmarks.rows import Row, required
from openvlharness.benchmarks.scoring import Scorer
from openvlharness.benchmarks.text.confined import check_sandbox
from openvlharness.benchmarks.text.sources import Source
from openvlharness.benchmarks.text.task import Task, TaskSettings, structured
from openvlharness.benchmarks.text.toolhop.functions import Functions
from openvlharness.benchmarks.text.toolhop.scorer import HopScorer, TagFormat
from openvlharness.config.section import Count, Positive

GATE = "TOOLHOP_ALLOW_DATASET_EXEC"


class ToolHop(Task):
    name = "toolhop"
    about = "ToolHop: multi-hop questions, answered by chaining each row's own functions"
    columns = ("answer_type",)
    heavy = ("functions", "tools")
    source = Source("bytedance-research/ToolHop", ("data/ToolHop.json",), local="ToolHop.*")

    class Settings(TaskSettings):
        max_turns: Count = 9
        tool_result_chars: Count = 6000
        tool_timeout_s: Positive = 10
        credit_tool_result: bool = True

    @property
    def defaults(self) -> Json:
        return super().defaults | {"agent": {"max_iterations": self.settings.max_turns}}

    @property
    def scorer(self) -> Scorer:
        return HopScorer(self.settings.credit_tool_result)

    def check(self, resources: Resources) -> None:
        if not (resources.allow_code or os.environ.get(GATE, "").strip() == "1"):
            raise ConfigError(
                "toolhop's tools are Python code from the data set: "
                f"pass --allow-code, or set {GATE}=1, to run it in the sandbox"
            )
        check_sandbox(resources)

    async def rows(self, resources: Resources) -> Sequence[Row]:
        needs = ("id", "question", "answer", "tools", "functions")
        return self.identified(await self.table(resources, needs=needs, drop=("sub_task",)))

    async def question(self, row: Row, resources: Resources) -> Question:
        self.check(resources)
        # The keys are the sub-questions, which would give the plan away.
        schemas = list(structured(row, "tools", dict).values())
        if not all(
            isinstance(each, dict) and isinstance(each.get("name"), str) for each in schemas
        ):
            raise InputError(f"row {row.id}: each value of 'tools' must be a schema with a name")
        sources = [str(source) for source in structured(row, "functions", list)]
        seconds, chars = self.settings.tool_timeout_s, self.settings.tool_result_chars
        toolkit = Functions(schemas, sources, seconds, chars, resources)
        return Question((required(row, "question"),), row.id, format=TagFormat(), toolkit=toolkit)
