"""`ovl doctor` and `ovl fetch`, which print a line for each check as it finishes."""

from __future__ import annotations

import argparse
from collections import Counter
from collections.abc import Callable, Iterator
from functools import partial

from openvlharness.base.errors import ConfigError
from openvlharness.base.text import one_line, pluralize
from openvlharness.cli.options import add_solver_options, overrides_from_args
from openvlharness.cli.steps import StepPrinter
from openvlharness.config.load import load_config
from openvlharness.config.schema import Config
from openvlharness.runtime import Runtime
from openvlharness.services.doctor.probes import CheckResult
from openvlharness.trajectory.events import EventListener, ProgressUpdated, TrajectoryEvent

CheckSuite = Callable[[Config, Runtime, EventListener], Iterator[CheckResult]]


def print_checks(checks: CheckSuite, args: argparse.Namespace) -> int:
    """The exit status: 1 if anything failed."""
    verdicts: Counter[str] = Counter()
    for finding in _run_checks(checks, args):
        verdicts[finding.status] += 1
        verdict = finding.status.replace("failed", "FAILED")
        print(f"{verdict:8} {finding.subject:19} {one_line(finding.text, 1000)}", flush=True)
    warnings = pluralize(verdicts["warning"], "warning")
    print(f"\n{verdicts['ok']} ok, {warnings}, {verdicts['failed']} failed")
    return 1 if verdicts["failed"] else 0


def _run_checks(checks: CheckSuite, args: argparse.Namespace) -> Iterator[CheckResult]:
    try:
        config = load_config(args.config, overrides_from_args(args))
    except ConfigError as error:
        yield CheckResult("configuration", "failed", str(error))
        return
    steps = StepPrinter()

    def show(event: TrajectoryEvent) -> None:
        if isinstance(event.body, ProgressUpdated):
            steps.on_event(event)

    with Runtime() as runtime:
        findings = checks(config, runtime, show)
        while True:
            with steps:  # only meanwhile: a spinner would take what is printed to stderr
                finding = next(findings, None)
            if finding is None:
                return
            yield finding


def add_doctor_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "The probes are real, so paid services charge for them. Nothing is downloaded."
    add_solver_options(parser)


def doctor_command(args: argparse.Namespace) -> int:

    from openvlharness.services.doctor.checks import run_checks

    return print_checks(run_checks, args)


def add_fetch_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = (
        "Weights go to the Hugging Face cache, which HF_HOME moves, and data to LMUData."
    )
    parser.add_argument(
        "--data", nargs="+", action="extend", metavar="NAME", help="also these benchmarks, whole"
    )
    add_solver_options(parser)


def fetch_command(args: argparse.Namespace) -> int:

    from openvlharness.services.doctor.fetch import download_all

    return print_checks(partial(download_all, data=args.data or ()), args)
