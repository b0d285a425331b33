"""`ovl find`: find and count objects or printed words in one image."""

from __future__ import annotations

import argparse
import sys
from pathlib import Path
from typing import TYPE_CHECKING

from openvlharness.base.files import write_atomically
from openvlharness.base.text import one_line
from openvlharness.cli.options import COUNT, FLAG, add_shared_options, config_from_args, parse_box
from openvlharness.cli.output import check_output_path, print_json

if TYPE_CHECKING:
    from openvlharness.media.detections import Detections

DRAWING_FORMATS = {".png": "PNG", ".jpg": "JPEG", ".jpeg": "JPEG", ".webp": "WEBP"}


def add_find_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "ovl find IMAGE [PHRASE] [options]"
    parser.epilog = (
        "examples:\n  ovl find examples/coffee.png cups\n"
        "  ovl find tray.jpg --like 120,80,175,135 --draw counted.jpg"
    )
    add = parser.add_argument
    add("image", metavar="IMAGE", help="an image, a PDF or its URL")
    add(
        "phrase",
        nargs="*",
        metavar="PHRASE",
        help="an object, or printed words (default: the kind of object that stands out)",
    )
    add(
        "--like",
        metavar="X1,Y1,X2,Y2",
        type=parse_box,
        action="append",
        help="find the objects that look like the one in this box, in pixels; may be repeated",
    )
    add("--page", **COUNT, help="the page to search, if the file has several")
    add("--json", **FLAG, help="print count, boxes, scores, labels, unchecked and unreliable")
    add("--draw", metavar="FILE", type=Path, help="write the image with each find numbered")
    add("-q", "--quiet", **FLAG, help="show warnings and errors, but no progress")
    add("--model", metavar="NAME", help="the model that confirms nouns and conditions, as in ask")
    add("--base-url", metavar="URL", help="the OpenAI-compatible server of that model")
    add_shared_options(parser, "--config", "--cache")


def find_command(args: argparse.Namespace) -> int:
    from openvlharness.builders.solver import build_solver
    from openvlharness.cli.steps import StepPrinter
    from openvlharness.media.draw import draw_detections
    from openvlharness.media.image import save_to_bytes

    check_output_path(args.draw, DRAWING_FORMATS, args.image)
    phrase = " ".join(args.phrase)
    with build_solver(config_from_args(args)) as agent, StepPrinter(quiet=args.quiet) as steps:
        found = agent.find(
            args.image, phrase, like=args.like, page=args.page, trajectory=steps.trajectory
        )
        _print_detections(found, as_json=args.json)
        if args.draw:
            image_format = DRAWING_FORMATS[args.draw.suffix.lower()]
            pixels = draw_detections(found).pixels()
            write_atomically(args.draw, save_to_bytes(pixels, image_format))
    return 0


def _print_detections(found: Detections, *, as_json: bool) -> None:
    """Print the count and then a line for each find. What is in doubt goes to stderr."""
    boxes = found.boxes.round().astype(int).tolist()
    if as_json:
        result = {
            "count": len(found),
            "boxes": boxes,
            "scores": found.scores.round(3).tolist(),
            "labels": found.labels,
            "unchecked": found.unchecked,
            "unreliable": found.unreliable,
        }
        print_json(result, indent=False)
    else:
        print(len(found))
        for box, score, label in zip(boxes, found.scores, found.labels, strict=True):
            print(",".join(map(str, box)), f"{score:.2f}", one_line(label), sep="\t")
    sys.stdout.flush()
    if found.unchecked:
        print(f"Not checked: {one_line(found.unchecked)}", file=sys.stderr)
    if found.unreliable:
        print(f"The count may be wrong: {one_line(found.unreliable)}", file=sys.stderr)
