"""GEPA with reflection on the whole team's transcript, as described in MAMUT (arXiv:2603.03565),
which published no code.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial

from openvlharness.optimizers import prompting
from openvlharness.optimizers.methods.gepa import BatchRefusedError, GepaEngine, GepaEngineSettings
from openvlharness.optimizers.methods.method import Method, Temperature
from openvlharness.optimizers.prompting import fill_template, make_excerpt, text_between
from openvlharness.optimizers.records import RolloutRecord
from openvlharness.optimizers.reflection import ReflectionRequest
from openvlharness.optimizers.search import Search, SearchScope


class MamutGepa(Method):
    """GEPA whose reflection reads the whole team's transcript, and that has no plateau.

    It searches and spends as `gepa` does, but runs until the budget is used, and refuses a batch
    that would exceed the budget.
    """

    name = "mamut_gepa"
    required_modules = {"gepa": "optimize"}  # noqa: RUF012

    class Settings(GepaEngineSettings):
        temperature: Temperature = 0.7
        """The reflection model's temperature."""

    settings: Settings

    def min_useful_budget(self, scope: SearchScope) -> int:
        return 2 * (len(scope.validation) + self.settings.minibatch_size)

    def run(self, search: Search) -> str:
        propose = partial(self._propose, search)
        engine = GepaEngine(search, self.settings, propose, whole_batches=True)
        try:
            return str(engine.run(lambda: None if search.remaining else "native_gepa_stop"))
        except BatchRefusedError:
            return "metric_call_cap"

    def _propose(
        self, search: Search, role: str, prompt: str, records: Sequence[RolloutRecord]
    ) -> str:
        if not any(record.messages_from(role) for record in records):
            return ""
        cases = [
            [
                *prompting.task_parts(search, record.example_id),
                make_excerpt(
                    "The whole transcript", prompting.format_transcript(record.messages, 1500), 6000
                ),
                *prompting.tool_call_parts(record),
                make_excerpt("The role's own turns", prompting.role_output(record, role), 3000),
                prompting.outcome_excerpt(record),
            ]
            for record in records
        ]
        parts = fill_template(
            "mamut_gepa",
            team=prompting.describe_team(search, role),
            prompt=prompt,
            contract=prompting.answer_instruction(search),
            cases=prompting.number_cases(cases),
        )
        reply = search.reflect(ReflectionRequest("mutate", parts, self.settings.temperature))
        return parse_proposed_prompt(reply)


def parse_proposed_prompt(reply: str) -> str:
    """Extract a proposed prompt: from `<prompt>` tags, else a code block, else an unclosed tag."""
    _, opened, rest = reply.rpartition("<prompt>")
    unclosed = rest.partition("</prompt>")[0].strip() if opened else ""
    return (
        text_between(reply, "<prompt>", "</prompt>") or prompting.last_code_block(reply) or unclosed
    )
