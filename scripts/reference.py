"""Generators of the pages in docs/reference that are derived from the source.

Each page calls one function here from a cog block. `make format` rewrites the pages, and
`make check` fails if one is stale. The output depends on neither the Python version nor the
terminal's width, so argparse's formatter and the `repr` of annotations are not used.
"""

from __future__ import annotations

import argparse
import ast
import enum
import inspect
import json
import re
import textwrap
from collections.abc import Iterable, Iterator, Sequence
from functools import cache
from importlib import import_module
from itertools import pairwise
from pathlib import Path
from typing import Annotated, Any, Literal, get_args, get_origin

import yaml
from pydantic import BaseModel
from pydantic.fields import FieldInfo

from openvlharness.cli.main import COMMANDS, command_parser
from openvlharness.config.dotenv import ALLOWED_VARIABLES
from openvlharness.config.schema import Config
from openvlharness.evaluation.judge import JudgeConfig
from openvlharness.models.types import ModelProfile
from openvlharness.optimizers.methods import METHODS, method_class
from openvlharness.optimizers.methods.method import Method
from openvlharness.optimizers.search import Search

ROOT = Path(__file__).resolve().parent.parent
PUBLIC_INTERFACE_FILE = ROOT / "tests/public_interface.txt"
VARIABLES_FILE = ROOT / "scripts/environment_variables.yaml"
TYPE_ALIAS_MODULES = {"ImageHandle": "openvlharness.tools.base"}  # where each one is defined
MAX_SIGNATURE_WIDTH = 96
TYPE_NAMES = {bool: "boolean", int: "integer", float: "number", str: "string", Any: "any"}
BOUND_SYMBOLS = {"gt": ">", "ge": "≥", "lt": "<", "le": "≤"}


# Markdown


def page(blocks: Iterable[str]) -> str:
    return "\n" + "\n\n".join(filter(None, blocks)) + "\n\n"


def table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = [header, ["---"] * len(header), *rows]
    cells = ([" ".join(cell.split()).replace("|", "\\|") for cell in line] for line in lines)
    return "\n".join(f"| {' | '.join(line)} |" for line in cells)


def link(text: str, heading: str) -> str:
    anchor = re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-")
    return f"[{text}](#{anchor})"


def escape_html(text: str) -> str:
    """Escape `<` outside code spans, where Markdown would take it for a tag."""
    return re.sub(r"(`[^`]*`)|<", lambda match: match[1] or "&lt;", text)


def docstring_markdown(docstring: str) -> str:
    """Convert a docstring to Markdown. Google-style sections, such as `Args:`, become lists."""

    def as_list(section: re.Match[str]) -> str:
        body = textwrap.dedent(section[2]).strip()
        items = [body] if section[1] == "Returns" else re.split(r"\n(?=\S)", body)
        items = [re.sub(r"^([*\w, ]+):", r"`\1`:", " ".join(item.split())) for item in items]
        return f"{section[1]}:\n\n" + "".join(f"- {item}\n" for item in items)

    sections = r"^(Args|Attributes|Raises|Returns):\n((?: +.*\n?)+)"
    return escape_html(re.sub(sections, as_list, docstring, flags=re.MULTILINE).strip())


# Docstrings and signatures, read from the source


@cache
def definition(obj: Any) -> Any:
    """The syntax tree of a module, class or function."""
    tree = ast.parse(textwrap.dedent(inspect.getsource(obj)))
    return tree if inspect.ismodule(obj) else tree.body[0]


def own_docstring(cls: type) -> str:
    """The docstring as written: not inherited, and not made up by `dataclass`."""
    return ast.get_docstring(definition(cls)) or ""


def own_members(owner: Any) -> Iterator[tuple[str, ast.stmt, str]]:
    """The name, statement and docstring of each member of a class or module."""
    body = list(definition(owner).body)
    for init in [node for node in body if getattr(node, "name", "") == "__init__"]:
        body += [n for n in init.body if type(n) is ast.Expr or ast.unparse(n).startswith("self.")]
    for node, following in pairwise([*body, None]):
        match node:
            case ast.FunctionDef() | ast.AsyncFunctionDef() | ast.ClassDef():
                yield node.name, node, ast.get_docstring(node) or ""
            case ast.AnnAssign(target=target) | ast.Assign(targets=[target]):
                text = getattr(following.value, "value", "") if type(following) is ast.Expr else ""
                docstring = inspect.cleandoc(text) if isinstance(text, str) else ""
                for name in getattr(target, "elts", [target]):
                    yield ast.unparse(name).removeprefix("self."), node, docstring


def find_member(cls: type, name: str) -> tuple[ast.stmt, str]:
    """A member's statement and docstring, from the class or its nearest base that has them."""
    bases = [base for base in cls.__mro__ if base.__module__.startswith("openvlharness")]
    found = [(node, doc) for base in bases for each, node, doc in own_members(base) if each == name]
    return found[0][0], next((doc for _, doc in found if doc), "")


def signature(node: ast.FunctionDef | ast.AsyncFunctionDef) -> str:
    """A code block with the signature, one parameter a line if it is long."""
    args = node.args

    def parameter(arg: ast.arg, default: ast.expr | None = None) -> str:
        annotation = f": {ast.unparse(arg.annotation)}" if arg.annotation else ""
        return arg.arg + annotation + (f" = {ast.unparse(default)}" if default else "")

    positional = [*args.posonlyargs, *args.args]
    defaults = [None] * (len(positional) - len(args.defaults)) + args.defaults
    parameters = [p for p in map(parameter, positional, defaults) if p not in ("self", "cls")]
    if args.vararg or args.kwonlyargs:
        parameters.append("*" + (parameter(args.vararg) if args.vararg else ""))
    parameters += map(parameter, args.kwonlyargs, args.kw_defaults)
    parameters += [f"**{parameter(args.kwarg)}"] if args.kwarg else []
    start = "async " * isinstance(node, ast.AsyncFunctionDef) + f"def {node.name}("
    end = f") -> {ast.unparse(node.returns)}" if node.returns else ")"
    text = start + ", ".join(parameters) + end
    if len(text) > MAX_SIGNATURE_WIDTH:
        text = "\n".join([start, *(f"    {each}," for each in parameters), end])
    return f"```python\n{text}\n```"


# cli.md


def cli_page() -> str:
    """A section for each command. An option group that repeats is listed only the first time."""
    overview = [[link(f"`ovl {n}`", f"ovl {n}"), command_parser(n).description] for n in COMMANDS]
    blocks, first_command = [table(["Command", "Description"], overview)], dict[str, str]()
    for name in COMMANDS:
        parser = command_parser(name)
        notes, examples = re.split(r"(?m)^examples?:\n|\Z", parser.epilog or "", maxsplit=1)
        blocks += [f"## {parser.prog}", parser.description, f"```text\n{usage(parser)}\n```"]
        blocks.append(help_markdown(notes.strip()))
        repeated: dict[str, list[str]] = {}
        for title, rows in option_groups(parser):
            options = table([title, "Description"], rows)
            if (first := first_command.setdefault(options, parser.prog)) == parser.prog:
                blocks.append(options)
            else:
                repeated.setdefault(first, []).append(title.lower())
        for first, titles in repeated.items():
            blocks.append(f"As in {link(f'`{first}`', first)}: {', '.join(titles)}.")
        if examples:
            blocks.append(f"```sh\n{textwrap.dedent(examples)}\n```")
    return page(blocks)


def documented_actions(actions: Iterable[argparse.Action]) -> list[argparse.Action]:
    return [each for each in actions if each.help != argparse.SUPPRESS and each.dest != "help"]


def option_groups(parser: argparse.ArgumentParser) -> Iterator[tuple[str, list[list[str]]]]:
    """The title and table rows of each argument group. Positionals join the ungrouped options."""
    positionals, ungrouped, *named = parser._action_groups
    groups = {"Options": positionals._group_actions + ungrouped._group_actions}
    groups |= {f"{g.title[0].upper()}{g.title[1:]} options": g._group_actions for g in named}
    for title, actions in groups.items():
        if actions := documented_actions(actions):
            yield title, [[f"`{invocation(each)}`", option_help(each)] for each in actions]


def invocation(action: argparse.Action) -> str:
    """How an option or positional argument is typed, such as `--data NAME ...`."""
    value = str(action.metavar or action.dest.upper()) if action.nargs != 0 else ""
    value = value.replace("|", " or ")  # MkDocs shows the backslash of an escaped pipe in code
    value += " ..." if action.nargs == "+" else ""
    return f"{', '.join(action.option_strings)} {value}".strip()


def option_help(action: argparse.Action) -> str:
    text = help_markdown((action.help or "").replace("%%", "%"))
    choices = ", ".join(f"`{choice}`" for choice in action.choices or ())
    return text[:1].upper() + text[1:] + "." + (f" One of {choices}." if choices else "")


def help_markdown(text: str) -> str:
    """Set the flags, variables, keys and placeholders of a help text in code spans."""
    code = r"(?<![\w-])--[a-z][\w-]*|\{\w+\}|(?:[\w.]+/)*[A-Za-z][\w.]*_[\w./<>-]*[\w>]"
    return escape_html(re.sub(code, r"`\g<0>`", text))


def usage(parser: argparse.ArgumentParser) -> str:
    positionals = [each for each in parser._actions if not each.option_strings]
    words = [f"[{invocation(a)}]" if a.nargs in ("?", "*") else invocation(a) for a in positionals]
    words += [invocation(each) for each in parser._actions if each.option_strings and each.required]
    return parser.usage or " ".join([parser.prog, *words, "[options]"])


# python.md


def python_page() -> str:
    """The names and members that the public interface lists, and the optimizer's two classes."""
    members: dict[str, list[str]] = {}
    modules: dict[str, str] = {}
    pattern = r"^python (openvlharness(?:\.bootstrap)?)\.(\w+)\.?(\w*)"
    for module, name, member in re.findall(pattern, PUBLIC_INTERFACE_FILE.read_text(), re.M):
        modules[name] = min(module, modules.get(name, module))
        members.setdefault(name, []).extend(filter(None, [member]))
    for cls in (Method, Search):
        modules[cls.__name__] = cls.__module__
        members[cls.__name__] = [name for name, _, _ in own_members(cls) if name[0] != "_"]
    objects = {name: getattr(import_module(module), name) for name, module in modules.items()}
    blocks = []
    for name, obj in sorted(objects.items(), key=lambda item: not inspect.isfunction(item[1])):
        blocks += [f"## `{name}`", f"`from {modules[name]} import {name}`"]
        if inspect.isfunction(obj):
            blocks += [signature(definition(obj)), docstring_markdown(inspect.getdoc(obj) or "")]
        elif name in TYPE_ALIAS_MODULES:
            variables = own_members(import_module(TYPE_ALIAS_MODULES[name]))
            blocks += [docstring_markdown(doc) for each, _, doc in variables if each == name]
        else:
            blocks += class_blocks(obj, members[name])
    return page(blocks)


def class_blocks(cls: type, names: Iterable[str]) -> list[str]:
    """A class's docstring, a table of its attributes, and its methods, in source order."""
    attributes, methods = [], []
    order = [name for name, _, _ in own_members(cls)]
    for name in sorted(set(names), key=lambda name: ([*order, name].index(name), name)):
        node, docstring = find_member(cls, name)
        is_method = isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef)
        if is_method and not any("property" in ast.unparse(d) for d in node.decorator_list):
            heading = f"### `{cls.__name__}.{name}`"
            methods += [heading, signature(node), docstring_markdown(docstring)]
        else:
            annotation = getattr(node, "annotation", None) or getattr(node, "returns", None)
            type_name = f"`{ast.unparse(annotation)}`".replace("|", "or") if annotation else ""
            attributes.append([f"`{name}`", type_name, escape_html(docstring)])
    attribute_table = table(["Attribute", "Type", "Description"], attributes) if attributes else ""
    return [docstring_markdown(own_docstring(cls)), attribute_table, *methods]


# configuration.md

CONFIGURATION_ROOTS = {
    "Top level": Config,
    "Model profile": ModelProfile,
    "Judge configuration": JudgeConfig,
}


def configuration_page() -> str:
    """A `##` heading for each top-level section, and a `###` for each section below it."""
    headings: dict[type[BaseModel], str] = {}

    def section(cls: type[BaseModel], path: str, heading: str, level: int) -> Iterator[str]:
        rows, children = [], []
        for name, field in cls.model_fields.items():
            key, nested = field.alias or name, nested_section(field.annotation)
            if nested and nested.model_fields and nested not in headings:
                child_path = f"{path}.{key}{item_suffix(field.annotation)}".lstrip(".")
                headings[nested] = f"`{child_path}`"
                children.append((nested, child_path))
            type_name = type_text(field.annotation, field.metadata, headings)
            description = escape_html(field_description(cls, name))
            rows.append([f"`{key}`", type_name, default_text(field), description])
        yield f"{'#' * level} {heading}"
        yield docstring_markdown(own_docstring(cls))
        yield table(["Key", "Type", "Default", "Meaning"], rows)
        for nested, child_path in children:
            yield from section(nested, child_path, headings[nested], 2 if cls is Config else 3)

    blocks = []
    for heading, cls in CONFIGURATION_ROOTS.items():
        blocks += section(cls, "", heading, 2)
    blocks += [
        "## Optimizer settings",
        "Give these to `ovl optimize run` as `--method-set KEY=VALUE`.",
    ]
    for method in map(method_class, METHODS):
        if method.Settings.model_fields:
            blocks += section(method.Settings, "", f"`{method.name}`", 3)
    return page(blocks)


def field_description(cls: type[BaseModel], name: str) -> str:
    """The docstring under a field or, for a section with none, the start of its class's."""
    nested = nested_section(cls.model_fields[name].annotation)
    return find_member(cls, name)[1] or (own_docstring(nested).split("\n\n")[0] if nested else "")


def nested_section(annotation: Any) -> type[BaseModel] | None:
    """The section class in an annotation such as `dict[str, ModelSection] | None`."""
    if get_origin(annotation):
        return next(filter(None, map(nested_section, get_args(annotation))), None)
    return annotation if inspect.isclass(annotation) and issubclass(annotation, BaseModel) else None


def item_suffix(annotation: Any) -> str:
    return {dict: ".NAME", tuple: "[]"}.get(get_origin(annotation), "")


def type_text(annotation: Any, metadata: Sequence[Any], headings: dict[Any, str]) -> str:
    """An annotation in YAML's terms, with the bounds of a number and a link to a section."""
    origin, args = get_origin(annotation), get_args(annotation)
    if origin is Annotated:
        return type_text(args[0], [*args[1:], *metadata], headings)
    if origin is Literal:
        return ", ".join(f"`{value}`" for value in args)
    if origin in (tuple, list):
        return f"list of {type_text(args[0], (), headings)}"
    if origin is dict:
        return "mapping" + ("" if args[1] is Any else f" to {type_text(args[1], (), headings)}")
    if origin:  # a union
        return " or ".join(type_text(arg, metadata, headings) for arg in args)
    if annotation in headings:
        return link("section", headings[annotation])
    if issubclass(annotation, BaseModel):
        return "section"
    if issubclass(annotation, enum.Enum):
        return ", ".join(f"`{member.value}`" for member in annotation)
    return "null" if annotation is type(None) else TYPE_NAMES[annotation] + bounds_text(metadata)


def bounds_text(metadata: Sequence[Any]) -> str:
    """The innermost lower and upper bound, less the one that only prevents overflow."""
    bounds = {}
    for constraint in (each for item in metadata for each in getattr(item, "metadata", [item])):
        for name, symbol in BOUND_SYMBOLS.items():
            if (limit := getattr(constraint, name, None)) is not None and limit < 2**63:
                bounds[name[0]] = f" {symbol} {limit}"
    return escape_html(",".join(bounds.values()))


def default_text(field: FieldInfo) -> str:
    if field.is_required():
        return "required"
    default = field.get_default(call_default_factory=True)
    if isinstance(default, BaseModel) or default in (None, "", (), {}):
        return ""
    text = json.dumps(default, default=lambda section: section.model_dump(exclude_unset=True))
    return "`" + text.replace('"', "") + "`"


# environment.md


def declared_variables() -> dict[str, dict[str, str]]:
    """Each environment variable's description, by topic."""
    return yaml.safe_load(VARIABLES_FILE.read_text("utf-8"))


def environment_page() -> str:
    def row(name: str, description: str) -> list[str]:
        is_allowed = ALLOWED_VARIABLES.fullmatch(re.sub("[<>]", "", name))
        return [f"`{name}`", "yes" if is_allowed else "no", escape_html(description)]

    blocks = []
    for topic, variables in declared_variables().items():
        rows = map(row, variables, variables.values())
        blocks += [f"## {topic}", table(["Variable", "From `.env`", "Meaning"], rows)]
    return page(blocks)
