"""`ovl serve worker`."""

from __future__ import annotations

import argparse
import sys
from typing import TYPE_CHECKING

from openvlharness.services.serving import Address, add_server_options, run_server
from openvlharness.services.worker.app import worker_app
from openvlharness.services.worker.kinds import KINDS, usual_port, wire_worker, worker_name

if TYPE_CHECKING:
    from openvlharness.trajectory.events import Event

SETTINGS = ("model", "device", "threshold", "postprocessing", "local_files_only")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("name", metavar="NAME", help=f"one of {', '.join(KINDS)}")
    add("--model", metavar="NAME", help="a hub model or a folder, in place of the usual weights")
    add("--device", help="cpu, mps, cuda or cuda:N (default: the fastest)")
    add("--threshold", type=float, help="the score that a detector's finds need")
    add("--postprocessing", choices=("paper", "standard"), help="for sam3 (default: paper)")
    add(
        "--local-files-only",
        action="store_const",
        const=True,
        help="for pi3 and mapanything: download nothing",
    )
    add_server_options(parser)


def run(args: argparse.Namespace) -> int:
    from openvlharness.context import Context
    from openvlharness.runtime import Runtime

    name, runtime = worker_name(args.name), Runtime()
    address = Address.from_args(args, port=usual_port(name))
    options = {key: value for key in SETTINGS if (value := getattr(args, key)) is not None}
    worker, context = wire_worker(name, options, runtime), Context()
    announced: set[str] = set()

    def announce(event: Event) -> None:
        if event.body.type == "progress" and event.body.task not in announced:
            announced.add(event.body.task)
            print(event.body.task, file=sys.stderr, flush=True)

    context.trajectory.follow(announce)
    return run_server(
        worker_app(worker), address, f"{name} worker", runtime, lambda: worker.warm_up(context)
    )
