"""`ovl ui`."""

from __future__ import annotations

import argparse
import tempfile
import threading
from pathlib import Path

from openvlharness.base.errors import InputError
from openvlharness.cli.solver_options import add_solver_options, solver_options
from openvlharness.services.access import Address, new_token, port_number
from openvlharness.services.peer import can_identify_peers

PORT = 8131


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "example:\n  ovl ui --model openai/gpt-5.5"
    add = parser.add_argument
    add(
        "--port",
        metavar="N",
        type=port_number,
        default=PORT,
        help=f"0 picks a free one (default: {PORT})",
    )
    add("--no-browser", action="store_true", help="print the address, but do not open it")
    add("--work-dir", metavar="DIR", type=Path, help="where the runs are (default: outputs)")
    add_solver_options(parser)


def run(args: argparse.Namespace) -> int:
    from openvlharness.runtime import Runtime
    from openvlharness.services.serving import run_server
    from openvlharness.services.ui.app import ui_application
    from openvlharness.services.ui.choices import Choices

    if args.work_dir and not args.work_dir.expanduser().is_dir():
        raise InputError(f"{args.work_dir}: no such folder; --work-dir is where the runs are")
    runtime = Runtime()
    choices = Choices(args.config, solver_options(args), runtime)
    app = ui_application(choices, args.work_dir or Path(choices.config.evaluation.work_dir))
    address = Address(port=args.port, token=new_token(), for_browser=True)
    with tempfile.TemporaryDirectory(prefix="ovl-ui-") as folder:

        def ready(url: str) -> None:
            if not args.no_browser:
                _open_browser(_launch_url(url, address, Path(folder)))

        return run_server(app, address, "ui", runtime, ready=ready)


def _launch_url(url: str, address: Address, private_folder: Path) -> str:
    """An address without the token, since every account can read a browser's command line."""
    if can_identify_peers():
        return url
    redirect = f'<meta http-equiv="refresh" content="0;url={address.with_token_in(url)}">'
    (page := private_folder / "open.html").write_text(f"<!doctype html>{redirect}", "utf-8")
    return page.as_uri()


def _open_browser(url: str) -> None:
    import webbrowser

    # In a thread, since some browsers return only when they are closed.
    threading.Thread(target=webbrowser.open, args=(url,), daemon=True).start()
