"""Every reader of a model's or a person's text, and the fragments that they look for.

A reader may return anything that can be stored, or raise one of `REFUSALS`.
"""

import asyncio
from functools import cache, partial
from pathlib import Path

from hypothesis import strategies as st
from PIL import Image as PIL

from openvlharness.agents import prediction
from openvlharness.agents.code import boxed, react, reply
from openvlharness.agents.code.checklist import Checklist
from openvlharness.agents.code.planning import CHECKLIST_HEADING
from openvlharness.agents.guided.model_router import choices_in
from openvlharness.agents.guided.routes import ROUTES
from openvlharness.agents.guided.scope import scope_of
from openvlharness.agents.guided.video.asking import Asking
from openvlharness.agents.guided.video.moments import Timing
from openvlharness.agents.guided.wording import Wording
from openvlharness.agents.question import FormatError
from openvlharness.agents.typed import JsonFormat
from openvlharness.backends.objects.vocabulary import meaning_of
from openvlharness.backends.web.passages import best_passages
from openvlharness.base.dates import find_dates
from openvlharness.base.errors import OvlError
from openvlharness.base.json_text import json_values
from openvlharness.base.stated import stated_number
from openvlharness.benchmarks import catalogue
from openvlharness.benchmarks.own.columns import lettered_options
from openvlharness.benchmarks.own.scorers import scorer_named
from openvlharness.benchmarks.rows import Row
from openvlharness.benchmarks.scoring import Attempt, Graded
from openvlharness.benchmarks.spatial.options import options_in
from openvlharness.benchmarks.tables.cells import list_cell
from openvlharness.benchmarks.tables.reader import read_table
from openvlharness.benchmarks.text.apibank.calls import CallFormat
from openvlharness.benchmarks.text.code.programs import ProgramFormat
from openvlharness.benchmarks.text.swe import suites
from openvlharness.benchmarks.text.tools.calculator import calculate
from openvlharness.benchmarks.visual import judging
from openvlharness.media.decode import adopt
from openvlharness.media.pages import chosen_pages
from openvlharness.media.pixels import PixelCache
from openvlharness.media.video.clip import Video
from openvlharness.models import replies
from openvlharness.models.messages import Picture, ToolSpec
from openvlharness.optimizers import wording
from openvlharness.optimizers.methods.mapro.rating import read_rating
from openvlharness.optimizers.methods.maspo.comparing import read_verdict
from openvlharness.optimizers.methods.maspob.variants import interface
from openvlharness.teams import formats, vote

VECTORS = Path(__file__).parents[1] / "vectors"
REFUSALS = (OvlError, FormatError, reply.MalformedError)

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
PIECES = [*MARKS, *WORDS, *NUMBERS, *MARKUP, *JSON]
texts = st.lists(st.sampled_from(PIECES) | st.text(max_size=3), max_size=14).map("".join)


def edited(original):
    """`original` with a stretch replaced, which gets further into a reader than noise does."""
    places = st.integers(0, len(original))
    middles = st.lists(st.sampled_from(PIECES), max_size=3).map("".join)
    return st.builds(
        lambda at, cut, middle: original[:at] + middle + original[at + cut :],
        *(places, st.integers(0, 6), middles),
    )


@cache
def _video():
    return Video.from_frames("video", [f"{n}.png" for n in range(20)], fps=2, cache=PixelCache())


@cache
def _pictures():
    images = [adopt(PIL.new("RGB", (8, 8), c), f"{c}.png", PixelCache()) for c in ("red", "blue")]
    return [Picture(image, f"input_image_{n}") for n, image in enumerate(images, 1)]


READERS = {
    "json_values": lambda text: list(json_values(text)),
    "stated_number": stated_number,
    "dates": find_dates,
    "read_text": lambda text: replies.read_text(text, [ToolSpec("zoom", "", {})]),
    "make_call": partial(replies.make_call, "id", "zoom"),
    "prediction": prediction.prediction,
    "tag_content": lambda text: prediction.tag_content(text, "thinking"),
    "typed": JsonFormat({"type": "object", "required": ["a"]}).extract,
    "move": reply.read_move,
    "boxed": boxed.boxed_or_whole,
    "react": lambda text: react.as_code(text, ["show"], "result_1"),
    "checklist": lambda text: str(Checklist.read(CHECKLIST_HEADING.split(text, maxsplit=1)[-1])),
    "routes": lambda text: [choice.phrases for choice in choices_in(text, ROUTES)],
    "wording": Wording.of,
    "follow_up": Wording.of("How many cups are there?").continued_by,
    "scope": lambda text: scope_of(text, [_pictures()[:1], _pictures()[1:]]).question,
    "video_question": Asking.of,
    "video_times": lambda text: Timing.of(text, _video()),
    "vocabulary": meaning_of,
    "passages": lambda text: best_passages(text, "answer", 500),
    "semi_structured": formats.SemiStructured().render,
    "structured_soft": formats.StructuredSoft().render,
    "vote": vote.plain_key,
    "list_cell": list_cell,
    "own_options": lettered_options,
    "spatial_options": options_in,
    "api_call": CallFormat().extract,
    "program": ProgramFormat().extract,
    "patch": suites.changed_files,
    "test_log": partial(suites.passed_tests, "psf/requests"),
    "calculator": calculate,
    "judge_letter": judging.lettered,
    "judge_word": judging.sole_yes_or_no,
    "pages": lambda text: chosen_pages(text, 10, "a.pdf"),
    "bare_prompt": wording.bare,
    "last_fenced": wording.last_fenced,
    "outermost_fenced": wording.outermost_fenced,
    "bullets": wording.bullets,
    "rating": read_rating,
    "verdict": read_verdict,
    "interface": lambda text: interface(text, ["solver"]),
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
        f"own_{kind}": (scorer_named("auto"), [Row("0", {**cells, "prediction": cells["answer"]})])
        for kind, cells in OWN_ROWS.items()
    }
    for file in sorted(VECTORS.glob("*.jsonl")):
        if not (benchmark := catalogue.find(file.stem)).scorer.runs_code:
            rows = [benchmark.adopt(row, n) for n, row in enumerate(read_table(file))]
            found[file.stem] = benchmark.scorer, rows
    return found


def graded(scorer, row, text, resources, runner=asyncio):
    attempt = Attempt(text)
    return Graded(row, attempt, runner.run(scorer.grade(row, attempt, resources)))
