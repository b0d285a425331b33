"""`ovl serve image-host`."""

from __future__ import annotations

import argparse

from openvlharness.backends.web.publishers import FOLDER_VARIABLE, UploadFolder
from openvlharness.services.image_host import PORT, image_host
from openvlharness.services.serving import Address, add_server_options, run_server


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--dir",
        metavar="FOLDER",
        help=f"where pictures are published (default: ${FOLDER_VARIABLE}, or a temporary folder)",
    )
    add_server_options(parser, PORT, public=True)


def run(args: argparse.Namespace) -> int:
    return run_server(image_host(UploadFolder(args.dir)), Address.from_args(args), "image host")
