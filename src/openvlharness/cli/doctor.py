"""`ovl doctor` and `ovl fetch`, which print a line for each check as it finishes."""

from __future__ import annotations

import argparse
from collections import Counter
from collections.abc import Callable, Iterator
from functools import partial

from openvlharness.base.errors import ConfigError
from openvlharness.base.text import one_line, pluralize
from openvlharness.cli.options import (
    MULTIPLE,
    add_solver_options,
    config_from_args,
)
from openvlharness.cli.steps import StepPrinter
from openvlharness.config.schema import Config
from openvlharness.runtime import Runtime
from openvlharness.services.doctor.checks import run_checks
from openvlharness.services.doctor.probes import CheckResult
from openvlharness.trajectory.events import EventListener, ProgressUpdated, TrajectoryEvent

CheckSuite = Callable[[Config, Runtime, EventListener], Iterator[CheckResult]]


def add_doctor_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "The probes are real, so paid services charge for them. Nothing is downloaded."
    add_solver_options(parser)


def doctor_command(args: argparse.Namespace) -> int:
    return _print_results(_run_checks(run_checks, args))


def add_fetch_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "Weights go to the Hugging Face cache (HF_HOME), and datasets to LMUData."
    parser.add_argument(
        "--data", **MULTIPLE, metavar="NAME", help="also download these benchmarks in full"
    )
    add_solver_options(parser)


def fetch_command(args: argparse.Namespace) -> int:
    from openvlharness.services.doctor.fetch import download_all

    return _print_results(_run_checks(partial(download_all, data=args.data or ()), args))


def _print_results(results: Iterator[CheckResult]) -> int:
    """Print each result and the totals. Returns the exit status, which is 1 if a check failed."""
    counts: Counter[str] = Counter()
    for result in results:
        counts[result.status] += 1
        label = "FAILED" if result.status == "failed" else result.status
        print(f"{label:8} {result.subject:19} {one_line(result.text, 1000)}", flush=True)
    warnings = pluralize(counts["warning"], "warning")
    print(f"\n{counts['ok']} ok, {warnings}, {counts['failed']} failed")
    return 1 if counts["failed"] else 0


def _run_checks(checks: CheckSuite, args: argparse.Namespace) -> Iterator[CheckResult]:
    """Load the configuration and yield the results of `checks`, showing download progress."""
    try:
        config = config_from_args(args)
    except ConfigError as error:
        yield CheckResult("configuration", "failed", str(error))
        return
    steps = StepPrinter()

    def show_progress(event: TrajectoryEvent) -> None:
        if isinstance(event.body, ProgressUpdated):
            steps.on_event(event)

    with Runtime() as runtime:
        results = checks(config, runtime, show_progress)
        while True:
            with steps:  # stopped between checks, or the spinner would redirect stdout to stderr
                result = next(results, None)
            if result is None:
                return
            yield result
