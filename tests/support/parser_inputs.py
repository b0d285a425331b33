"""Every text parser and scorer, with the text fragments used to fuzz them.

A reader may return anything that can be stored, or raise one of `REFUSALS`.
"""

import asyncio
from functools import cache, partial
from pathlib import Path

from hypothesis import strategies as st
from PIL import Image as PIL

from openvlharness.agents import output
from openvlharness.agents.code import parsing
from openvlharness.agents.code.state import ReviewChecklist
from openvlharness.agents.code.strategy import CHECKLIST_HEADING
from openvlharness.agents.guided.follow_up import resolve_follow_up
from openvlharness.agents.guided.language import correct_wording, is_english
from openvlharness.agents.guided.plan import parse_plan
from openvlharness.agents.guided.query import Query
from openvlharness.agents.guided.routing import ROUTES, parse_route_choices
from openvlharness.agents.guided.session import resolve_scope
from openvlharness.agents.guided.video_query import TimeReferences, VideoQuery
from openvlharness.agents.output import JsonFormat
from openvlharness.agents.types import FormatError
from openvlharness.backends.detection.detr import classes_for_phrase
from openvlharness.backends.web.visit import select_passages
from openvlharness.base.dates import find_dates
from openvlharness.base.errors import OvlError
from openvlharness.base.numeric_answer import extract_number
from openvlharness.base.text import find_json_values
from openvlharness.benchmarks import catalogue
from openvlharness.benchmarks.benchmark import Attempt, GradedRow
from openvlharness.benchmarks.custom.rows import parse_inline_options
from openvlharness.benchmarks.custom.scorers import create_scorer
from openvlharness.benchmarks.rows import Row, parse_list_cell
from openvlharness.benchmarks.spatial.dataset import options_from_text
from openvlharness.benchmarks.tables import read_table
from openvlharness.benchmarks.text import swe
from openvlharness.benchmarks.text.apibank import ApiCallFormat
from openvlharness.benchmarks.text.execution import ProgramFormat
from openvlharness.benchmarks.text.tools import calculate
from openvlharness.benchmarks.visual import judging
from openvlharness.benchmarks.visual.answers import parse_single_yes_no
from openvlharness.media.decode import image_from_pil, select_pages
from openvlharness.media.pixel_cache import PixelCache
from openvlharness.media.video import Video
from openvlharness.models import reply_parsing
from openvlharness.models.types import ImagePart, ToolSpec
from openvlharness.optimizers import prompting
from openvlharness.optimizers.methods.mapro import parse_rating
from openvlharness.optimizers.methods.maspo import parse_preference
from openvlharness.optimizers.methods.maspob import interface_tokens
from openvlharness.teams import formats, vote

VECTORS = Path(__file__).parents[1] / "vectors"
REFUSALS = (OvlError, FormatError, parsing.MalformedReplyError)

MARKS = [*" \n\t\r.,:;-*`\"'\\()[]{}<>#/$%_=|?!^+", "```", "**", "''", "\n\n", "\n ", ", ", "- "]
WORDS = [
    *("a", "A", "B", "a ", "A ", "(A)", "A. ", "B) ", "yes", "no ", "not ", "and ", "or ", "the "),
    *("answer", "Answer: ", "the answer is ", "final answer", "option ", "How many ", "cups "),
    *("left of ", "at ", "from ", "to ", "last ", "seconds ", "half ", "m", "cm", "Score: ", "İ"),
]
NUMBERS = [
    *("1", "0", "1 ", "1,", "1.", "-3", "0.5", "1e999", "1e-999", "1/0", "1:", "NaN", "Infinity"),
    *("9" * 400, "9" * 5000, "²", "٣", "½", "one ", "hundred ", "million ", "1,000"),
]
MARKUP = [
    *("<answer>", "</answer>", "<think>", "</think>", "<thinking>", "</thinking>", "<prompt>"),
    *("<tool_call>", "</tool_call>", "<function=f>", "<parameter=p>", "<|tool_call_begin|>"),
    *("\\boxed{", "\\frac{", "\\sqrt", "\\text{", "```json\n", "```python\n", "\n```\n"),
    *("**Purpose**: x\n**Reasoning**: x\n**Next Goal**: x\n**Code**:", "**Code**", "CHECKLIST"),
    *("\n[STATUS]\n", "\n[SUMMARY]\n", "JSON_REPORT:", "count: ", "[Api(", "x=", "diff --git "),
]
JSON = [
    *('{"', '":', '{"a":', '{"name":"zoom","arguments":', '{"tool":"show","args":', "null", "true"),
    *('[{"bbox_2d":', '"label":', '"score":', "[1,2,3,4]", "[1e999,NaN,-1,0]", "}]", '"\\ud83d"'),
    *('[{"description":', '{"status":', '"InputImages[0]"', "[" * 1200, "\0", "\u2028", "\xa0"),
]
FRAGMENTS = [*MARKS, *WORDS, *NUMBERS, *MARKUP, *JSON]
texts = st.lists(st.sampled_from(FRAGMENTS) | st.text(max_size=3), max_size=14).map("".join)


def mutated_texts(original):
    """`original` with a stretch replaced, which gets further into a reader than noise does."""
    places = st.integers(0, len(original))
    middles = st.lists(st.sampled_from(FRAGMENTS), max_size=3).map("".join)
    return st.builds(
        lambda at, cut, middle: original[:at] + middle + original[at + cut :],
        *(places, st.integers(0, 6), middles),
    )


@cache
def _video():
    return Video.from_frames("video", [f"{n}.png" for n in range(20)], fps=2, cache=PixelCache())


@cache
def _pictures():
    images = [
        image_from_pil(PIL.new("RGB", (8, 8), c), f"{c}.png", PixelCache()) for c in ("red", "blue")
    ]
    return [ImagePart(image, f"input_image_{n}") for n, image in enumerate(images, 1)]


READERS = {
    "json_values": lambda text: list(find_json_values(text)),
    "stated_number": extract_number,
    "dates": find_dates,
    "read_text": lambda text: reply_parsing.parse_reply_text(text, [ToolSpec("zoom", "", {})]),
    "make_call": partial(reply_parsing.make_tool_call, "id", "zoom"),
    "prediction": output.extract_prediction,
    "tag_content": lambda text: output.extract_tag(text, "thinking"),
    "typed": JsonFormat({"type": "object", "required": ["a"]}).extract,
    "move": parsing.parse_step,
    "boxed": parsing.extract_boxed_answer,
    "react": lambda text: parsing.tool_call_to_code(text, ["show"], "result_1"),
    "checklist": lambda text: str(
        ReviewChecklist.parse(CHECKLIST_HEADING.split(text, maxsplit=1)[-1])
    ),
    "routes": lambda text: [choice.phrases for choice in parse_route_choices(text, ROUTES)],
    "wording": Query.parse,
    "photo_plan": lambda text: parse_plan(f"How many {text}"),
    "spelling": correct_wording,
    "language": is_english,
    "follow_up": partial(resolve_follow_up, ["How many cups are there?"]),
    "scope": lambda text: resolve_scope(text, [_pictures()[:1], _pictures()[1:]]).question,
    "video_question": lambda text: VideoQuery.parse(text, _video()),
    "video_times": lambda text: TimeReferences.parse(text, _video()),
    "vocabulary": classes_for_phrase,
    "passages": lambda text: select_passages(text, "answer", 500),
    "semi_structured": formats.SemiStructuredFormat().render,
    "structured_soft": formats.StructuredSoftFormat().render,
    "vote": vote.normalize_vote_key,
    "list_cell": parse_list_cell,
    "own_options": parse_inline_options,
    "spatial_options": options_from_text,
    "api_call": ApiCallFormat().extract,
    "program": ProgramFormat().extract,
    "patch": swe.changed_files,
    "test_log": partial(swe.passed_tests, "psf/requests"),
    "calculator": calculate,
    "judge_letter": judging.parse_letter_verdict,
    "judge_word": parse_single_yes_no,
    "pages": lambda text: select_pages(text, 10, "a.pdf"),
    "bare_prompt": prompting.unwrap_prompt,
    "last_fenced": prompting.last_code_block,
    "outermost_fenced": prompting.outermost_code_block,
    "bullets": prompting.parse_bullets,
    "rating": parse_rating,
    "verdict": parse_preference,
    "interface": lambda text: interface_tokens(text, ["solver"]),
}

OWN_ROWS = {
    "yes_no": {"question": "Is it red?", "answer": "yes"},
    "choice": {"question": "Which?\nA. red\nB. blue", "answer": "B"},
    "count": {"question": "How many cups?", "answer": "3"},
    "number": {"question": "How far is it in m?", "answer": "2.5"},
    "text": {"question": "What does it say?", "answer": "Open daily"},
}


@cache
def scored_rows():
    """By name, each scorer that runs no code, with its sample rows."""
    found = {
        f"own_{kind}": (create_scorer("auto"), [Row("0", {**cells, "prediction": cells["answer"]})])
        for kind, cells in OWN_ROWS.items()
    }
    for file in sorted(VECTORS.glob("*.jsonl")):
        if not (benchmark := catalogue.find_benchmark(file.stem)).scorer.runs_code:
            rows = [benchmark.normalize_row(row, n) for n, row in enumerate(read_table(file))]
            found[file.stem] = benchmark.scorer, rows
    return found


def grade_text(scorer, row, text, resources, runner=asyncio):
    attempt = Attempt(text)
    return GradedRow(row, attempt, runner.run(scorer.grade(row, attempt, resources)))
