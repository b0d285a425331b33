"""The visual benchmarks, built from `catalogue.yaml`, and the prompt layouts of their questions."""

from __future__ import annotations

import asyncio
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import cached_property

from openvlharness.agents.types import Question
from openvlharness.base.errors import ConfigError
from openvlharness.base.files import load_packaged_yaml
from openvlharness.base.text import Json
from openvlharness.benchmarks.benchmark import Benchmark, BenchmarkResources
from openvlharness.benchmarks.metrics import spar_answer_kind
from openvlharness.benchmarks.questions import (
    QuestionParts,
    format_options,
    image_offsets,
    interleave_images,
    locate_media_errors,
    row_options,
)
from openvlharness.benchmarks.rows import Row, require_text
from openvlharness.benchmarks.visual import dataset
from openvlharness.benchmarks.visual.dataset import VisualBenchmarkSettings, VisualEntry
from openvlharness.benchmarks.visual.detection import DetectionScorer
from openvlharness.benchmarks.visual.documents import LongDocumentScorer, ShortAnswerScorer
from openvlharness.benchmarks.visual.loading import load_visual_rows
from openvlharness.benchmarks.visual.scorers import (
    ChoiceScorer,
    CountScorer,
    HallusionScorer,
    OpenAnswerScorer,
    SpatialChoiceScorer,
    VisualScorer,
    VisualSparScorer,
    gold_variants,
)
from openvlharness.config.validation import validate_as
from openvlharness.media.image import Image

PICK_INSTRUCTION = "Pick the right option."
LETTER_INSTRUCTION = "Reply with only the letter of the right option."
BACKTICK_LETTER_INSTRUCTION = "Reply with only the letter of the right option, inside backticks."
SHORT_ANSWER_INSTRUCTION = "Reply with one word or phrase."
LONG_DOCUMENT_INSTRUCTION = 'Reply with only a number, a phrase, a JSON list or "Not answerable".'
BOX_GRID_NOTE = (
    "The numbers are box coordinates, on a grid from 0 to 1000 that starts at the top left."
)
TASKS_WITH_BOXES = ("position_matching", "camera_motion_infer")

PAPER_PRESET = "qwen3_8b_paper"
WEB_TOOLS = ("text_search", "image_search", "web_visit")
FLAGS_BREAKDOWN = "skills"


def _question_text(row: Row, *after: str) -> str:
    """A row's hint and question, followed by the non-empty lines of `after`."""
    hint = row.text("hint").strip()
    lines = (hint and f"Hint: {hint}", require_text(row, "question"), *after)
    return "\n".join(filter(None, lines))


def _options_in_lines(row: Row, images: Sequence[Image]) -> QuestionParts:
    options = format_options(row_options(row))
    after = ("Options:", *options, PICK_INSTRUCTION) if options else ()
    return [*images, _question_text(row, *after)]


def _options_in_a_line(row: Row, images: Sequence[Image]) -> QuestionParts:
    options = ", ".join(format_options(row_options(row), ":"))
    listed = options and f"Options: {options}"
    return [*images, _question_text(row, listed, BACKTICK_LETTER_INSTRUCTION)]


def _options_with_colons(row: Row, images: Sequence[Image]) -> QuestionParts:
    options = format_options(row_options(row), ":")
    return [*images, _question_text(row, *options, LETTER_INSTRUCTION)]


def _images_at_markers(row: Row, images: Sequence[Image]) -> QuestionParts:
    """Put each image at an `<image>` marker of the prompt. Extra images go before the last text."""
    *pieces, last = (piece.strip() for piece in require_text(row, "input_prompt").split("<image>"))
    parts: QuestionParts = []
    for number, piece in enumerate(pieces):
        parts += [piece, *images[number : number + 1]]
    return [part for part in (*parts, *images[len(pieces) :], last) if part != ""]


def _spar_question(row: Row, images: Sequence[Image]) -> QuestionParts:
    task = require_text(row, "task")
    instructions = {"number": SHORT_ANSWER_INSTRUCTION, "choice": LETTER_INSTRUCTION, "view": ""}
    note = BOX_GRID_NOTE if task in TASKS_WITH_BOXES else ""
    return [*images, _question_text(row, note, instructions[spar_answer_kind(task)])]


# By the `layout` of a catalogue entry.
VISUAL_LAYOUTS: dict[str, Callable[[Row, Sequence[Image]], QuestionParts]] = {
    "plain": lambda row, images: [*images, require_text(row, "question")],
    "text_first": lambda row, images: [require_text(row, "question"), *images],
    "prompt": lambda row, images: [*images, require_text(row, "prompt")],
    "options_in_lines": _options_in_lines,
    "options_in_a_line": _options_in_a_line,
    "listed_options": _options_with_colons,
    "at_offsets": lambda row, images: interleave_images(
        row.text("question"), images, image_offsets(row)
    ),
    "at_markers": _images_at_markers,
    "by_task": _spar_question,
    "short_answer": lambda row, images: [*images, _question_text(row, SHORT_ANSWER_INSTRUCTION)],
    "long_document": lambda row, images: [*images, _question_text(row, LONG_DOCUMENT_INSTRUCTION)],
}


class VisualBenchmark(Benchmark):
    """A visual benchmark, defined by its entry in `catalogue.yaml`."""

    Settings = VisualBenchmarkSettings

    def __init__(self, name: str, entry: VisualEntry) -> None:
        self.name, self.about, self.entry = name, entry.about, entry
        self.columns = (FLAGS_BREAKDOWN,) if entry.flags else entry.columns
        if entry.published:
            base, harness = entry.published
            self.published = {PAPER_PRESET: {"base": base, "harness": harness}}

    @cached_property
    def settings(self) -> VisualBenchmarkSettings:
        return validate_as(VisualBenchmarkSettings, {})  # also checks the environment's values

    @property
    def scorer(self) -> VisualScorer:
        entry = self.entry
        match entry.scorer:
            case "boxes":
                metric = "AP, mean over domains" if entry.labelled else "AP"
                return DetectionScorer(entry.labelled, self.settings.score_mode, metric)
            case "choice":
                return ChoiceScorer(entry.gold)
            case "judged":
                return OpenAnswerScorer(entry, self._judge_protocol())
            case "spatial_choice":
                return SpatialChoiceScorer()
            case "count":
                return CountScorer()
            case "spar":
                return VisualSparScorer()
            case "yes_no":
                return HallusionScorer()
            case "anls" | "relaxed_accuracy":
                return ShortAnswerScorer(entry.scorer)
            case "long_document":
                return LongDocumentScorer()

    @property
    def defaults(self) -> Json:
        return {"capabilities": {"also": list(WEB_TOOLS)}} if self.entry.web else {}

    async def rows(self, resources: BenchmarkResources) -> Sequence[Row]:
        rows = await load_visual_rows(self.name, self.entry, resources)
        if self.entry.rows not in (None, len(rows)):  # other tools share the data directory
            self.notices = [
                f"{self.name}.tsv has {len(rows):,} rows, not the published {self.entry.rows:,}, "
                f"so the score is not comparable; delete it from {resources.folder} to replace it"
            ]
        return rows

    async def question(self, row: Row, resources: BenchmarkResources) -> Question:
        images = []
        for source in await asyncio.to_thread(dataset.image_sources, row):
            with locate_media_errors(source, "image"):
                images += await resources.pictures(source)
        parts = VISUAL_LAYOUTS[self.entry.layout](row, images)
        return Question(tuple(parts), row.id, format=self.scorer.answer_format(row))

    def normalize_row(self, row: Row, position: int) -> Row:
        row = replace(row, id=row.text("index").strip() or str(position))
        return dataset.decrypt_row(row, self.entry.encrypted) if self.entry.encrypted else row

    def gold(self, row: Row) -> str:
        if self.entry.scorer == "judged":
            return " | ".join(gold_variants(row, self.entry))
        return row.text(self.entry.gold)

    def labels(self, row: Row) -> Mapping[str, str]:
        if not self.entry.flags:
            return super().labels(row)
        active = [flag for flag in self.entry.flags if row.text(flag) in ("1", "1.0", "True")]
        return {FLAGS_BREAKDOWN: "+".join(active) or "none"}

    def _judge_protocol(self) -> str:
        """The judge prompt to use: the `judge_prompt` setting where allowed, or the default."""
        entry, chosen = self.entry, self.settings.judge_prompt
        if entry.fixed_protocol or chosen is None:
            return entry.protocol
        protocols = ("judge_vdr", "judge_rs", entry.authors_judge or "hle")
        if chosen != "hle" and chosen not in protocols:
            raise ConfigError(
                f"{self.name} has no judge_prompt '{chosen}'; choose from {', '.join(protocols)}"
            )
        return protocols[-1] if chosen == "hle" else chosen


def benchmarks() -> dict[str, Benchmark]:
    entries = load_packaged_yaml(__package__, "catalogue.yaml")
    return {name: VisualBenchmark(name, VisualEntry(**entry)) for name, entry in entries.items()}
