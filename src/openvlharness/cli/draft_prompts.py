"""`ovl draft-prompts`: have a model write a team's role prompts for a new task."""

from __future__ import annotations

import argparse
import os
import sys
from pathlib import Path

from openvlharness.base.errors import InputError
from openvlharness.base.files import check_writable, read_text
from openvlharness.base.text import Json, counted
from openvlharness.cli.solver_options import TOPOLOGIES, positive


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("task", metavar="TASK", help="what the team will be asked, in words or as a text file")
    add("--out", type=Path, required=True, metavar="FILE", help="a new file, for --prompts")
    add("--config", metavar="FILE", help="a configuration with the team, the model or both")
    add("--topology", choices=TOPOLOGIES, help="the team to write for (default: single)")
    add("--team-size", type=positive(int), metavar="N", help="how many members (default: 4)")
    add("--model", metavar="NAME", help="the model that writes (default: PROMPT_GEN_MODEL)")
    add("--base-url", metavar="URL", help="its server (default: PROMPT_GEN_BASE_URL)")


def run(args: argparse.Namespace) -> int:
    from openvlharness.bootstrap.models import Models
    from openvlharness.config.lineup import cast_of
    from openvlharness.config.load import load_config
    from openvlharness.config.options import Options
    from openvlharness.config.prompts import write_prompts
    from openvlharness.context import Context
    from openvlharness.runtime import Runtime
    from openvlharness.teams.drafting import draft_prompts

    task = _task(args.task)
    if args.out.exists():
        raise InputError(f"{args.out}: this exists already; name a new file")
    check_writable(args.out)
    options = Options(args.model, args.base_url, topology=args.topology, team_size=args.team_size)
    config = load_config(args.config, options)
    team = config.team.model_copy(update={"topology": config.team.topology or "single"})
    cast = cast_of(team)
    general = {role: cast.parts[role].prompt for role in cast.members.values()}
    if writer := _writer(args):
        config = load_config({"services": {"models": {"writer": writer}}})
    with Runtime() as runtime:
        model = Models(config, runtime).get()
        print(f"Asking {model.name} for {counted(len(general), 'prompt')}", file=sys.stderr)
        prompts = runtime.run(draft_prompts(model, task, str(team.topology), general, Context()))
    write_prompts(args.out, prompts, {"task": task, "drafted_by": model.name})
    print(args.out)
    return 0


def _task(given: str) -> str:
    if os.path.isfile(given) or (" " not in given and Path(given).suffix):  # noqa: PTH113
        given = read_text(Path(given))
    if not given.strip():
        raise InputError("the task is empty; say what the team will be asked")
    return given.strip()


def _writer(args: argparse.Namespace) -> Json:
    """The model that the PROMPT_GEN variables name. Their key goes only to their own server."""
    from openvlharness.config.models import provider_of
    from openvlharness.config.variables import key_for

    name, base = os.environ.get("PROMPT_GEN_MODEL"), os.environ.get("PROMPT_GEN_BASE_URL")
    chooser = "PROMPT_GEN_BASE_URL" if base else "PROMPT_GEN_MODEL"
    key = key_for(chooser, "PROMPT_GEN_API_KEY") or None
    if not (name or base) or (args.model and provider_of(args.model) and not args.base_url):
        return {}
    if args.base_url and args.base_url != base:
        base, key = args.base_url, None
    elif base:
        key = key or ""  # never MODEL_API_KEY, which is for another server
    entry = {"name": args.model or name, "base": base, "key": key}
    return {field: value for field, value in entry.items() if value is not None}
