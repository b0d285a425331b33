"""The sources of the generated reference pages are complete. `make check` finds stale pages."""

import ast
import re
from importlib.util import module_from_spec, spec_from_file_location
from pathlib import Path

import pytest

from openvlharness.cli.main import COMMANDS, command_parser

ROOT = Path(__file__).parent.parent
PACKAGE = ROOT / "src/openvlharness"
VARIABLE_NAME = re.compile(r"[A-Z][A-Z0-9]*(_[A-Z0-9]+)+|LMUData")
# Set for libraries and child processes, or passed on to them, and no setting of ours.
INTERNAL_VARIABLES = re.compile(
    r"""GIT_\w+ | \w+_(NUM_THREADS|VERBOSITY|DISABLE_TELEMETRY) | OVL_DOTENV_LOADED | DA3_LOG_LEVEL
      | LD_LIBRARY_PATH | MALLOC_ARENA_MAX | OMP_WAIT_POLICY | TOKENIZERS_PARALLELISM""",
    re.VERBOSE,
)
NOT_VARIABLES = {
    "OMP_THREAD_LIMIT",  # set for Tesseract's process
    "NAME_OR_FILE",
    "STORE_NAME",
}  # a metavar and an opcode


@pytest.fixture(scope="module")
def reference():
    spec = spec_from_file_location("reference", ROOT / "scripts/reference.py")
    spec.loader.exec_module(module := module_from_spec(spec))
    return module


@pytest.mark.parametrize("command", COMMANDS)
def test_every_option_has_a_help_text(command):
    parser = command_parser(command)
    assert [action.dest for action in parser._actions if not action.help] == []
    assert parser.format_help()


@pytest.mark.parametrize(("page", "min_rows"), [("configuration_page", 200), ("python_page", 50)])
def test_every_key_and_attribute_has_a_description(reference, page, min_rows):
    rows = re.findall(r"^\| `.*", getattr(reference, page)(), re.MULTILINE)
    assert len(rows) > min_rows
    assert [row for row in rows if row.endswith("|  |")] == []


def test_help_text_is_converted_to_markdown(reference):
    text = "like --base-url or MODEL_API_KEY, with {port} and <b>"
    expected = "like `--base-url` or `MODEL_API_KEY`, with `{port}` and &lt;b>"
    assert reference.help_markdown(text) == expected


def variables_in_source():
    """The variable names in presets, in `*_VARIABLE` constants and in modules that use environ."""
    names = set()
    for path in PACKAGE.rglob("*.py"):
        source = path.read_text("utf-8")
        if not re.search(r"\b(environ|getenv)\b|_VARIABLES? =", source):
            continue
        for node in ast.walk(ast.parse(source)):
            if isinstance(node, ast.Constant) and VARIABLE_NAME.fullmatch(str(node.value)):
                names.add(node.value)
    for path in PACKAGE.rglob("*.yaml"):
        names.update(re.findall(r"(?:\$\{|_variable: )([A-Z]\w+)", path.read_text("utf-8")))
    return {name for name in names - NOT_VARIABLES if not INTERNAL_VARIABLES.fullmatch(name)}


def test_the_table_of_variables_matches_the_source(reference):
    declared = {name for topic in reference.declared_variables().values() for name in topic}
    in_source = variables_in_source()
    assert sorted(in_source - declared) == [], f"add these to {reference.VARIABLES_FILE.name}"
    # Libraries read the HF_ and XDG_ variables, and SpatialClaw's names are a pattern.
    unread = declared - in_source
    assert [name for name in unread if not re.match("HF_|XDG_|SPATIAL_AGENT_<", name)] == []
