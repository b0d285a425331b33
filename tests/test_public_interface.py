"""What programs may rely on. After a deliberate addition, run this file to rewrite the snapshot.

A line that was released never leaves `public_interface.txt`, unless a new one allows all it did.
"""

import argparse
import inspect
import re
from pathlib import Path
from typing import get_args

from pydantic import BaseModel

import openvlharness
from openvlharness import bootstrap
from openvlharness.benchmarks import catalogue
from openvlharness.cli.main import COMMANDS, command_parser
from openvlharness.config.documents import list_presets
from openvlharness.config.schema import Config
from openvlharness.evaluation.judge import JudgeConfig

SNAPSHOT = Path(__file__).with_name("public_interface.txt")
PACKAGE = Path(openvlharness.__file__).parent
SERVERS = {
    "api": ["services/chat_api.py"],
    "router": ["services/router.py"],
    "worker": ["services/worker*.py", "backends/remote/wire.py"],
    "image-host": ["services/image_host.py"],
}
# Of each exported class, the members that are public.
MEMBERS = {
    "Answer": "text value status error artefact usage degradations detections trajectory "
    "save_report termination_reason",
    "Attempt": "text artefact detections",
    "Benchmark": "name about scorer rows question",
    "Capability": "name Args run",
    "Context": "memory",
    "Detections": "image query boxes scores labels masks model nms",
    "Evidence": "text images values summary",
    "Grade": "score explanation read",
    "Image": "id name width height size pixels crop original",
    "Question": "parts id text images",
    "Reasoner": "ask aask generate agenerate solve layout variant close",
    "Row": "id cells text",
    "Runtime": "close",
    "Scorer": "grade",
    "Summary": "benchmark model solver state stopped rows done metric score row_mean interval "
    "repeats spread metrics breakdowns failures unjudged degradations usage tools cost folder",
    "Trajectory": "follow to_json from_json",
    "Transcript": "image text regions",
}


def signature(function):
    """Names, order and which are optional. Types and defaults may be written anew."""
    parameters = [
        each.replace(
            annotation=each.empty, default=each.empty if each.default is each.empty else ...
        )
        for each in inspect.signature(function).parameters.values()
        if each.name != "self"
    ]
    return str(inspect.Signature(parameters)).replace("Ellipsis", "...")


def python_interface():
    for module in (openvlharness, bootstrap):
        for name in module.__all__:
            thing, path = getattr(module, name), f"python {module.__name__}.{name}"
            yield path + (signature(thing) if inspect.isfunction(thing) else "")
            for member in MEMBERS.get(name, "").split():
                if inspect.isroutine(value := getattr(thing, member, None)):
                    awaited = " async" * inspect.iscoroutinefunction(value)
                    yield f"{path}.{member}{signature(value)}{awaited}"
                elif member in (*dir(thing), *inspect.get_annotations(thing)):
                    yield f"{path}.{member}"


def command_options():
    for name in COMMANDS:
        for action in command_parser(name)._actions:
            if action.help != argparse.SUPPRESS and action.dest != "help":
                flag = " ".join(action.option_strings) or action.dest.upper()
                yield f"ovl {name} {flag} {'|'.join(map(str, action.choices or ()))}".strip()


def config_keys(kind, path):
    if isinstance(kind, type) and issubclass(kind, BaseModel):
        for name, field in kind.model_fields.items():
            inner = f"{path}.{field.alias or name}"
            yield from list(config_keys(field.annotation, inner)) or [inner]
    for argument in get_args(kind):
        yield from config_keys(argument, path)


def server_routes():
    for server, patterns in SERVERS.items():
        for file in (file for pattern in patterns for file in PACKAGE.glob(pattern)):
            for route in re.findall(r'"(/[a-z{][\w/{}-]*)"', file.read_text()):
                yield f"route {server} {route}"


def public_interface():
    names = [
        *(f"preset {name}" for name in list_presets()),
        *(
            f"benchmark {name}"
            for each in catalogue.BENCHMARK_FAMILIES
            for name in catalogue.load_family(each)
        ),
    ]
    settings = [*config_keys(Config, "config"), *config_keys(JudgeConfig, "judge")]
    return {*python_interface(), *command_options(), *settings, *server_routes(), *names}


def test_nothing_is_taken_away_or_added_by_accident():
    recorded, present = set(SNAPSHOT.read_text().splitlines()), public_interface()
    assert sorted(recorded - present) == [], "programs may rely on these"
    assert sorted(present - recorded) == [], f"if these are meant, run python {__file__}"


if __name__ == "__main__":
    SNAPSHOT.write_text("".join(f"{line}\n" for line in sorted(public_interface())))
