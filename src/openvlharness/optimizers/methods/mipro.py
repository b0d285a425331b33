"""MIPROv2 (Opsahl-Ong et al., arXiv:2406.11695): propose instructions and few-shot demonstrations,
and search their combinations with Optuna.
"""

from __future__ import annotations

import json
import random
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

from openvlharness.base.settings import ConfigSection, PositiveInt
from openvlharness.base.text import Json, truncate_middle
from openvlharness.models.types import MessagePart
from openvlharness.optimizers import prompting
from openvlharness.optimizers.methods.method import Method, Temperature
from openvlharness.optimizers.prompting import fill_template, make_excerpt, unwrap_prompt
from openvlharness.optimizers.records import PromptBundle, RolloutRecord
from openvlharness.optimizers.reflection import ReflectionRequest
from openvlharness.optimizers.search import Search, SearchScope

SEED_BASE = 9
MAX_DEMO_FIELD_CHARS = 1400
MAX_SUMMARY_BATCHES, ROWS_PER_BATCH, ROWS_WITH_IMAGES = 10, 10, 2
MAX_PROMPT_DEMOS = 3
DEMOS_HEADING = (
    "Here are runs that went well. Take them as guidance on the way of working, and do not copy "
    "their answers."
)
TIPS = {
    "none": "",
    "creative": "Feel free to try an approach that is quite unlike the present one.",
    "concise": "Make it as short and clear as it can be.",
    "descriptive": "Make it detailed, so that it leaves nothing to guess.",
    "high_stakes": "Set it in a situation where a mistake would be costly.",
    "persona": "Give the agent a persona that suits the task.",
}
Demos = Sequence[Json]


class Mipro(Method):
    """Proposes instructions and demonstrations for each role, and searches their combinations.

    Optuna's TPE sampler picks the combinations. With the published split sizes it costs 200
    rollouts, plus those that find the demonstrations.
    """

    name = "mipro"
    required_modules = {"optuna": "optimize"}  # noqa: RUF012

    class Settings(ConfigSection):
        candidates: PositiveInt = 3
        """The number of instructions, and of demonstration sets, for each role."""
        trials: PositiveInt = 3
        """The combinations to score on all validation rows, besides the seed. TPE's first ten
        trials are random, so raise this for a real model of the search space.
        """
        max_demos: PositiveInt = 4
        """The maximum number of demonstrations in a set."""
        temperature: Temperature = 1.0
        """The reflection model's temperature."""

    settings: Settings

    def min_useful_budget(self, scope: SearchScope) -> int:
        return 2 * len(scope.validation)

    def run(self, search: Search) -> str:
        scope, settings = search.scope, self.settings
        generator = random.Random(SEED_BASE + scope.seed)
        demo_budget = scope.budget - (settings.trials + 1) * len(scope.validation)
        demos = bootstrap_demo_sets(
            search, settings.candidates, settings.max_demos, demo_budget, generator
        )
        texts = propose_instructions(search, demos, settings.temperature, generator)
        sizes = {f"{role}.instruction": len(texts[role]) for role in scope.roles}
        sizes |= {f"{role}.demos": len(demos[role]) for role in scope.roles}

        def bundle_of(choice: Mapping[str, int]) -> PromptBundle:
            prompts = {}
            for role in scope.roles:
                text, demo_set = choice[f"{role}.instruction"], choice[f"{role}.demos"]
                prompts[role] = with_demos(texts[role][text], demos[role][demo_set])
            return PromptBundle(prompts)

        def score(choice: Mapping[str, int]) -> float:
            records = search.run(bundle := bundle_of(choice), scope.validation)
            mean = sum(record.score for record in records) / len(scope.validation)
            search.note("trial", choice=choice, bundle=bundle.sha256, validation=mean)
            return mean

        best = score(seed_choice := dict.fromkeys(sizes, 0))
        with _optuna_study(sizes, seed_choice, best, SEED_BASE + scope.seed) as (study, space):
            for _ in range(settings.trials):
                if not search.remaining:
                    return "rollout_budget_spent"
                is_complete, trial = search.remaining >= len(scope.validation), study.ask(space)
                study.tell(trial, mean := score(trial.params))
                if mean > best:
                    best = mean
                    search.adopt(bundle_of(trial.params))
        return "num_trials_complete" if is_complete else "rollout_budget_spent"


@contextmanager
def _optuna_study(
    sizes: Mapping[str, int], first: Mapping[str, int], score: float, seed: int
) -> Iterator[tuple[Any, Any]]:
    """Yield a TPE study that knows the seed's score, and its search space, with logging muted."""
    import optuna
    from optuna.distributions import CategoricalDistribution

    space = {name: CategoricalDistribution(range(size)) for name, size in sizes.items()}
    verbosity = optuna.logging.get_verbosity()
    optuna.logging.set_verbosity(optuna.logging.WARNING)
    try:
        with warnings.catch_warnings(action="ignore"):
            sampler = optuna.samplers.TPESampler(seed=seed, multivariate=True)
        study = optuna.create_study(direction="maximize", sampler=sampler)
        study.add_trial(optuna.trial.create_trial(params=first, distributions=space, value=score))
        yield study, space
    finally:
        optuna.logging.set_verbosity(verbosity)


def bootstrap_demo_sets(
    search: Search, sets: int, max_demos: int, max_rollouts: int, generator: random.Random
) -> dict[str, list[Demos]]:
    """Build `sets` sets of few-shot demonstrations for each role, from successful rollouts.

    The first set is empty, the last comes from the first training rows, and the others come from
    shuffled rows. At most `max_rollouts` are spent, so that the budget still covers the trials.
    """
    train, found = search.scope.train, list[list[RolloutRecord]]([[]])
    for number in range(1, sets):
        is_last = number == sets - 1
        rows = train if is_last else generator.sample(train, len(train))
        wanted = max_demos if is_last else generator.randint(1, max_demos)
        max_rows = (max_rollouts - search.spent) // (sets - number)
        found.append(_collect_successes(search, rows, wanted, max_rows))
    search.note("demos", rows=[[record.example_id for record in records] for records in found])
    return {
        role: [
            [_make_demo(search, r, role) for r in records if r.messages_from(role)]
            for records in found
        ]
        for role in search.scope.roles
    }


def with_demos(instruction: str, demos: Demos) -> str:
    return "\n\n".join([instruction, DEMOS_HEADING, format_demos(demos)]) if demos else instruction


def format_demos(demos: Demos) -> str:
    blocks = (json.dumps(demo, ensure_ascii=False, indent=1) for demo in demos)
    return "\n\n".join(f"Example {number}:\n{block}" for number, block in enumerate(blocks, 1))


def _collect_successes(
    search: Search, rows: Sequence[str], wanted: int, max_rows: int
) -> list[RolloutRecord]:
    """Run the seed on rows until `wanted` succeed, never running more at once than are missing."""
    rows, found = rows[: max(0, max_rows)], list[RolloutRecord]()
    while rows and (missing := wanted - len(found)):
        records, rows = search.run(search.scope.seed_bundle, rows[:missing]), rows[missing:]
        found += [record for record in records if record.score > 0]
    return found


def _make_demo(search: Search, record: RolloutRecord, role: str) -> Json:
    question = search.question(record.example_id)
    calls = [f"{c.name}({c.arguments})" for c in record.tool_events if c.source == role]
    demo = {
        "task": question.text + ("\n(It came with images.)" if question.images else ""),
        "tool_calls": "\n".join(calls),
        "role_trace": prompting.role_output(record, role),
        "answer": record.final_output,
    }
    return {key: truncate_middle(text, MAX_DEMO_FIELD_CHARS) for key, text in demo.items() if text}


def propose_instructions(
    search: Search, demos: Mapping[str, list[Demos]], temperature: float, generator: random.Random
) -> dict[str, list[str]]:
    """Propose one instruction for each of a role's demonstration sets.

    The proposals are grounded in summaries of the data and of the solver. The seed prompt is the
    first instruction, and replaces any empty proposal.
    """

    def reflect_all(template: str, fields: Sequence[Mapping[str, object]]) -> list[str]:
        requests = [
            ReflectionRequest(template, fill_template(f"mipro_{template}", **values), temperature)
            for values in fields
        ]
        return search.reflect_all(requests)

    seed = search.scope.seed_bundle
    wanted = [(role, index) for role, sets in demos.items() for index in range(1, len(sets))]
    texts = {role: [seed[role]] for role in demos}
    if not wanted:
        return texts
    notes = reflect_all("notes", [{"rows": batch} for batch in _data_batches(search)])
    excerpts = [make_excerpt("Notes", text, 2000) for text in notes]
    [data] = reflect_all("summary", [{"notes": excerpts}])
    prompts = [make_excerpt(f"The instructions of {role}", seed[role], 3000) for role in demos]
    template_fields: list[dict[str, object]] = [
        {
            "team": prompting.describe_team(search, role),
            "prompts": prompts,
            "prompt": seed[role],
            "data": make_excerpt("The data", data, 3000),
            "demos": make_excerpt(
                "Runs that went well", format_demos(_demos_from(demos[role], index)), 8000
            ),
            "tip": generator.choice(list(TIPS.values())),
        }
        for role, index in wanted
    ]
    for step, label in (("program", "The system"), ("role", "The role's part in it")):
        for fields, reply in zip(template_fields, reflect_all(step, template_fields), strict=True):
            fields[step] = make_excerpt(label, reply, 2000)
    for (role, _), reply in zip(wanted, reflect_all("instruction", template_fields), strict=True):
        texts[role].append(unwrap_prompt(reply) or seed[role])
    return texts


def _data_batches(search: Search) -> list[list[MessagePart]]:
    """Training rows with their gold answers, in batches for the reflection model to summarise."""
    rows = search.scope.train[: MAX_SUMMARY_BATCHES * ROWS_PER_BATCH]
    cases = [
        [
            *prompting.task_parts(
                search, row, 1000, include_images=position % ROWS_PER_BATCH < ROWS_WITH_IMAGES
            ),
            make_excerpt("Expected answer", search.gold(row), 300),
        ]
        for position, row in enumerate(rows)
    ]
    starts = range(0, len(cases), ROWS_PER_BATCH)
    return [prompting.number_cases(cases[i : i + ROWS_PER_BATCH], "Row") for i in starts]


def _demos_from(sets: Sequence[Demos], index: int) -> Demos:
    """The first few demonstrations, starting at the set with this index and wrapping around."""
    return [demo for demos in (*sets[index:], *sets[:index]) for demo in demos][:MAX_PROMPT_DEMOS]
