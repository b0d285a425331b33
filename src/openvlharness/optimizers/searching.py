"""The first phase: a method searches, and `optimization.json` seals what came of it."""

from __future__ import annotations

import time
from contextlib import ExitStack, closing

from openvlharness.base.errors import InputError, UnavailableError
from openvlharness.base.redact import redact_locations
from openvlharness.base.text import Json, one_line
from openvlharness.optimizers.advice import Adviser, AdviserError, Counsel
from openvlharness.optimizers.attempts import Attempts, NothingAnsweredError, UnusableError
from openvlharness.optimizers.bill import Bill
from openvlharness.optimizers.folder import JobFolder, write_sealed
from openvlharness.optimizers.ledger import ContractError, Ledger
from openvlharness.optimizers.logbook import Logbook
from openvlharness.optimizers.memo import Memo
from openvlharness.optimizers.plan import Plan
from openvlharness.optimizers.search import Search
from openvlharness.optimizers.seeds import LogicalSeeds
from openvlharness.optimizers.status import Status

INFRASTRUCTURE_INVALID = "infrastructure_invalid"
FAILURE_KINDS: dict[type[Exception], str] = {
    UnusableError: INFRASTRUCTURE_INVALID,
    AdviserError: "reflection_failure",
    ContractError: "contract_failure",
    Exception: "program_failure",
}


def run_search(plan: Plan, job: Json, folder: JobFolder, status: Status) -> Json:
    """The content of `optimization.json`. Any failure but an unusable rollout is raised too."""
    scope, started = plan.scope, time.monotonic()
    ledger, bill = Ledger(scope.budget), Bill(plan.prices)
    seeds = LogicalSeeds(scope.seed, job["cell_id"])
    status.begin("optimize", f"Searching with {plan.method.name}", scope.budget, bill)
    stop_reason, failure = None, None
    with ExitStack() as opened:

        def memo(name: str) -> Memo:
            return opened.enter_context(closing(Memo(folder.search / f"{name}.jsonl")))

        def counsel(adviser: Adviser, name: str) -> Counsel:
            return Counsel(adviser, memo(name), seeds, bill, plan.rollouts.at_once)

        logbook = Logbook(folder.search, scope.seed_bundle, scope.validation, status)
        opened.enter_context(closing(logbook))
        attempts = Attempts(plan.rollouts, ledger, memo("attempts"), status)
        reflection = counsel(plan.reflection, "reflections")
        rows = {row.id: row for name in ("train", "validation") for row in plan.splits[name]}
        task_model = counsel(plan.task_model, "probes")
        search = Search(
            scope, rows, plan.rollouts, ledger, seeds, attempts, reflection, task_model, logbook
        )
        try:
            stop_reason = plan.method.run(search)
        except (InputError, NothingAnsweredError, UnavailableError, OSError):
            raise  # the set-up's fault, and no outcome of the search
        except Exception as error:
            failure = error

    result = {"method": plan.method.name, "stop_reason": stop_reason, "steps": logbook.notes}
    write_sealed(folder.search / "optimizer_result.json", "optimizer_result", result)
    kind = failure and next(name for of, name in FAILURE_KINDS.items() if isinstance(failure, of))
    outcome = {
        "cell_id": job["cell_id"],
        "status": "failed" if failure else "completed",
        "failure_kind": kind,
        "error": failure and one_line(redact_locations(str(failure) or repr(failure)), 600),
        "stop_reason": stop_reason,
        "budget": ledger.snapshot(),
        "usage": bill.as_json(),
        "elapsed_seconds": round(time.monotonic() - started, 3),
        "seed_bundle": scope.seed_bundle.as_json(),
        "incumbent_bundle": logbook.best.as_json(),
        "training_ids": scope.train,
        "validation_ids": scope.validation,
        "warnings": _warnings(logbook, reflection, ledger),
        "files": folder.search_files(),
    }
    sealed = folder.write("optimization", outcome)
    if failure and kind != INFRASTRUCTURE_INVALID:
        raise failure
    return sealed


def _warnings(logbook: Logbook, reflection: Counsel, ledger: Ledger) -> list[str]:
    warnings = [*logbook.warnings, *logbook.troubles.warnings(f"{ledger.charged:,} rollouts")]
    if reflection.empty:
        lost = f"{reflection.empty:,} of {reflection.calls:,}"
        warnings.append(f"Reflection gave no usable reply to {lost} requests")
    return warnings + [f"Reflection: {note}" for note in list(reflection.notes)[:3]]
