"""`ovl track`: one row for each individual in a video, with when it came and went."""

from __future__ import annotations

import argparse
import sys
from collections import Counter
from collections.abc import Sequence
from contextlib import nullcontext
from pathlib import Path
from typing import TYPE_CHECKING

from openvlharness.base.files import atomic_file, write_atomically
from openvlharness.base.text import Json, pluralize, to_json
from openvlharness.cli.options import FLAG, add_shared_options, config_from_args, parse_box
from openvlharness.cli.output import check_output_path

if TYPE_CHECKING:
    from openvlharness.api.tracking import TrackedIndividual

COLUMNS = ("id", "label", "entry", "exit", "visits", "crossings", "thumbnail", "check")


def add_track_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "ovl track VIDEO PHRASE [options]"
    parser.epilog = (
        "examples:\n  ovl track door.mp4 person --out visits.csv\n"
        "  ovl track road.mp4 car --line 0,180,640,180 --draw marked.mp4"
    )
    add = parser.add_argument
    add("video", metavar="VIDEO", help="a video or its URL")
    add("phrase", nargs="+", metavar="PHRASE", help='what to follow, such as "people in red"')
    add(
        "--line",
        metavar="X1,Y1,X2,Y2",
        type=parse_box,
        help="count crossings of this line, in pixels",
    )
    add("--json", **FLAG, help="print the rows as JSON, and not as CSV")
    add(
        "-o",
        "--out",
        metavar="FILE",
        type=Path,
        help="write the rows to this .csv or .json file, with thumbnails in a folder beside it",
    )
    add("--draw", metavar="FILE", type=Path, help="write an .mp4 with each individual marked")
    add("-q", "--quiet", **FLAG, help="show warnings and errors, but no progress")
    add("--model", metavar="NAME", help="the model that checks conditions, as in ask")
    add("--base-url", metavar="URL", help="the OpenAI-compatible server of that model")
    add_shared_options(parser, "--config", "--cache")


def track_command(args: argparse.Namespace) -> int:
    from openvlharness.builders.solver import build_solver
    from openvlharness.cli.steps import StepPrinter
    from openvlharness.media.marked_video import write_marked_video
    from openvlharness.media.sources import load_video

    check_output_path(args.out, (".csv", ".json"), args.video)
    check_output_path(args.draw, (".mp4",), args.video)
    config, phrase = config_from_args(args), " ".join(args.phrase)
    with build_solver(config) as agent, StepPrinter(quiet=args.quiet) as steps:
        video = agent.runtime.run(load_video(args.video, agent.runtime.pixel_cache))
        rows = agent.track(video, phrase, line=args.line, trajectory=steps.trajectory)
        _write_rows(rows, args)
        if args.draw:
            with atomic_file(args.draw) as file:
                paths = [(row.visits, row.boxes) for row in rows]
                write_marked_video(file, video.with_settings(config.video), paths, args.line)
    if not args.quiet:
        directions = Counter(each.direction for row in rows for each in row.crossings)
        crossed = ", ".join(f"{count} {name}" for name, count in directions.items()) or "none"
        total = pluralize(len(rows), "individual")
        print(f"{total}; crossings: {crossed}" if args.line else total, file=sys.stderr)
    return 0


def _write_rows(rows: Sequence[TrackedIndividual], args: argparse.Namespace) -> None:
    from openvlharness.evaluation.export import write_safe_csv
    from openvlharness.media.image import save_to_bytes

    records: list[Json] = []
    for row in rows:
        thumbnail = args.out and f"{args.out.stem}_thumbnails/{row.id}.jpg"
        if thumbnail:
            write_atomically(
                args.out.parent / thumbnail, save_to_bytes(row.thumbnail.pixels(), "JPEG")
            )
        values = row.entry, row.exit, row.visits, list(map(vars, row.crossings)), thumbnail
        records.append(dict(zip(COLUMNS, (row.id, row.label, *values, row.check), strict=True)))
    is_json = args.out.suffix.lower() == ".json" if args.out else args.json
    with atomic_file(args.out) if args.out else nullcontext(sys.stdout.buffer) as file:
        if is_json:
            file.write(to_json(records) + b"\n")
            return
        for record in records:
            record["visits"] = "; ".join(f"{a:g} to {b:g}" for a, b in record["visits"])
            record["crossings"] = "; ".join(
                "{direction} at {time:g}".format(**c) for c in record["crossings"]
            )
        cells = (["" if cell is None else str(cell) for cell in r.values()] for r in records)
        write_safe_csv(file, [list(COLUMNS), *cells], ",")
