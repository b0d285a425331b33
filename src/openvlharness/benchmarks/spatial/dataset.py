"""A spatial benchmark's catalogue entry, and the ids, derived cells and options of its rows."""

from __future__ import annotations

import re
from collections.abc import Callable
from dataclasses import replace
from itertools import product
from string import Formatter, ascii_uppercase
from typing import Literal

from pydantic import Field

from openvlharness.base.settings import ConfigSection
from openvlharness.base.text import Json
from openvlharness.benchmarks.metrics import spar_level
from openvlharness.benchmarks.rows import Row, parse_list_cell, parse_literal

Strictness = Literal["whole_reply", "first_word", "first_word_of_numbers"]

MINDCUBE_SETTINGS = ("around", "rotation", "translation", "among")
SPATIALTREE_COLUMNS = ("metricfunc", "spatree0", "spatree1", "spatree2")

OptionsByLetter = dict[str, str]
LABEL = r"\(?([A-Z])[.:)]"
# What may precede a label, the most reliable first, since an option's text may contain "B.".
LABEL_PREFIXES = (r"\n", ";", r"[^\S \t]|[,?:]|(?<![ \t])[ \t]")
LABEL_PATTERNS = [re.compile(rf"(?:^|{before})[ \t]*+{LABEL}") for before in LABEL_PREFIXES]


class SpatialEntry(ConfigSection):
    """One spatial benchmark's entry in `catalogue.yaml`, whose header explains the fields."""

    about: str
    repo: str
    folder: str
    table: str
    fallback_table: str = ""
    part: str = ""
    parts: tuple[str, ...] = ("",)
    rows_key: str | None = None
    id: str = "{id}"
    grouped_by: str = ""
    derive: str = ""
    lazy_columns: tuple[str, ...] = ()

    embedded: tuple[str, ...] = ()
    images: tuple[str, ...] = ()
    videos: tuple[str, ...] = ()
    layout: str = "plain"
    video: dict[str, int] = Field(default_factory=dict)

    question: str = "question"
    options: tuple[str, ...] = ()
    gold: tuple[str, ...] = ("answer",)
    gold_is_index: bool = False
    columns: tuple[str, ...]
    numeric: tuple[str, ...] = ()
    scorer: str = "by_row"
    metric: str = "accuracy"
    strict: Strictness | None = None


class SpatialBenchmarkSettings(ConfigSection):
    """The user's settings for a spatial benchmark."""

    strict: bool = True
    """Require a bare answer where the official scorer does. If false, parse all leniently."""


def template_columns(template: str) -> list[str]:
    """The column names in a template such as "{scene}/{video}.mp4"."""
    return [name for _, name, _, _ in Formatter().parse(template) if name]


def expand_template(template: str, row: Row) -> list[str]:
    """Fill a template from a row: once for each item of a list cell, never for an empty cell."""
    names = template_columns(template)
    lists = (parse_list_cell(row.cell(name)) for name in names)
    cells = ([str(item) for item in items if item is not None] for items in lists)
    return [template.format_map(dict(zip(names, each, strict=True))) for each in product(*cells)]


def add_derived_cells(row: Row, entry: SpatialEntry, position: int) -> Row:
    """Add a row's derived cells and set its id, falling back on its position."""
    row = replace(row, cells=row.cells | CELL_DERIVERS[entry.derive](row))
    return replace(row, id=next(iter(expand_template(entry.id, row)), str(position)))


def _erqa_cells(row: Row) -> Json:
    """Label an ERQA row as having one image or several, by its offsets so as not to load them."""
    if not (offsets := parse_list_cell(row.cell("visual_indices"))):
        return {}
    return {"pictures": "several" if len(offsets) > 1 else "one"}


def _mindcube_cells(row: Row) -> Json:
    name = row.text("id").lower()
    return {"setting": next((setting for setting in MINDCUBE_SETTINGS if setting in name), "other")}


def _mmsivideo_cells(row: Row) -> Json:
    bracketed = re.match(r"\((.+?)\)", kind := row.text("type"))
    return {"group": bracketed[1] if bracketed else kind and "Planning and Prediction"}


def _spatialtree_cells(row: Row) -> Json:
    extra = row.cell("extra_info")
    extra = parse_literal(extra) if isinstance(extra, str) else extra
    known = {key: extra.get(key) for key in SPATIALTREE_COLUMNS} if isinstance(extra, dict) else {}
    return known | {"first_video": next(iter(parse_list_cell(row.cell("video"))), None)}


def _viewspatial_cells(row: Row) -> Json:
    paths = map(str, parse_list_cell(row.cell("image_path")))
    return {"image_path": [path.removeprefix("ViewSpatial-Bench/") for path in paths]}


CELL_DERIVERS: dict[str, Callable[[Row], Json]] = {
    "": lambda _: {},
    "erqa": _erqa_cells,
    "mindcube": _mindcube_cells,
    "mmsi": lambda row: {"group": row.text("question_type").partition(" (")[0]},
    "mmsivideo": _mmsivideo_cells,
    "omnispatial": lambda row: {"picture": row.text("id").partition("_")[0]},
    "sparbench": lambda row: {"level": spar_level(row.text("task"))},
    "spatialtree": _spatialtree_cells,
    "viewspatial": _viewspatial_cells,
}


def row_choices(row: Row, entry: SpatialEntry) -> OptionsByLetter:
    """A row's options by letter: those in its columns, or else those inside its question."""
    return options_from_columns(row, entry) or options_from_text(row.text(entry.question))


def options_from_columns(row: Row, entry: SpatialEntry) -> OptionsByLetter:
    """A row's options by letter, from the column or columns that its catalogue entry names."""
    if len(entry.options) != 1:
        texts = (row.text(column).strip() for column in entry.options)
        return {letter: text for letter, text in zip(ascii_uppercase, texts, strict=False) if text}
    cell = row.cell(entry.options[0])
    if isinstance(cell, str) and cell.lstrip().startswith(("[", "{")):  # as text in a spreadsheet
        cell = parse_literal(cell) if cell.lstrip()[0] == "{" else parse_list_cell(cell)
    if isinstance(cell, dict):
        return {key: str(text) for key, text in sorted(cell.items()) if text is not None}
    if isinstance(cell, str):
        return options_from_text(cell)
    texts = (str(item).strip() for item in parse_list_cell(cell))
    return _strip_labels(dict(zip(ascii_uppercase, texts, strict=False)))


def options_from_text(text: str) -> OptionsByLetter:
    """Parse the options inside a question's text, from the longest run of labels A, B, C..."""
    runs = [_last_longest_run(list(labels.finditer(text))) for labels in LABEL_PATTERNS]
    if len(run := max(runs, key=len)) < 2:
        return {}
    ends = [*(label.start() for label in run[1:]), len(text)]
    texts = (text[label.end() : end] for label, end in zip(run, ends, strict=True))
    return {label[1]: each.strip(" \t\r\n,;") for label, each in zip(run, texts, strict=True)}


def _last_longest_run(labels: list[re.Match[str]]) -> list[re.Match[str]]:
    """Find the last of the longest runs of consecutive option labels that start at A.

    A further "A." restarts the run only before the last B. After that, it is part of an option's
    text.
    """
    best: list[re.Match[str]] = []
    run: list[re.Match[str]] = []
    last_b = max((label.start() for label in labels if label[1] == "B"), default=-1)
    for label in labels:
        if ord(label[1]) == ord("A") + len(run):
            run.append(label)
        elif label[1] == "A" and len(run) <= 2 and label.start() < last_b:
            run = [label]
        if len(run) >= len(best):
            best = run
    return best


def _strip_labels(options: OptionsByLetter) -> OptionsByLetter:
    """Remove redundant labels such as "A." from the start of listed options.

    A prefix is a label only if every option has one or it is the option's own letter, so a lone
    "U.S." or "B. Smith" stays.
    """
    labels = {letter: re.match(rf"{LABEL}\s*", text) for letter, text in options.items()}
    stripped = dict(options)
    for letter, label in labels.items():
        if label and (all(labels.values()) or label[0][:3] == f"{letter}. "):
            stripped[letter] = options[letter][label.end() :]
    return stripped
