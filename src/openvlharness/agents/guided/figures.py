"""Checking the figures in a reply against the transcript, and correcting miscopied ones."""

from __future__ import annotations

import re
from dataclasses import dataclass, replace
from difflib import SequenceMatcher

from openvlharness.agents.output import JsonFormat
from openvlharness.agents.strategy import ConversationState
from openvlharness.base.dates import find_dates
from openvlharness.base.numbers import plain_digits
from openvlharness.base.parsing import topic
from openvlharness.base.quantities import Quantity, find_quantities
from openvlharness.base.stated import COUNTING, asked_scale, asked_unit
from openvlharness.models.types import ModelReply

# The answer to these is worked out, so it need not be printed.
COMPUTES = re.compile(
    r"\b(?:sum|add|plus|minus|difference|average|mean|twice|double|half|split|each|per|without"
    r"|times|round(?:ed)?|combined|together|convert|percent(?:age)?|absolute|if|more|less)\b",
    re.IGNORECASE,
)
# "How much was refunded?" has the direction in it, so its answer needs no sign.
DIRECTED = re.compile(
    r"\b(?:refunded|discounted|saved?|lost|lose|spen[dt]|withdr[ae]wn?|deducted|paid|pay|owed?"
    r"|f[ae]ll|drop(?:ped)?|decreased?)\b",
    re.IGNORECASE,
)


@dataclass(frozen=True)
class PrintedFigure:
    """A quantity in a transcript."""

    quantity: Quantity
    text: str
    label: set[str]
    """The words of its row, or of the row above if it stands alone."""

    @property
    def with_plain_sign(self) -> str:
        """As printed, but with a leading minus for brackets or a trailing minus."""
        if self.quantity.value >= 0 or "cr" in self.text.lower():
            return self.text
        return "-" + re.sub(r"(?i)[-−–‐‑‒﹣－()]|^minus|^negative", "", self.text).strip()


def with_printed_figures(
    reply: ModelReply, transcript: str, question: str, dialogue: ConversationState
) -> ModelReply:
    """`reply` with each figure that it miscopied from `transcript` as it is printed there."""
    if not transcript.strip():
        return reply
    profile, text = dialogue.profile, reply.text
    writes_json = profile.writes_json or profile.calls_tools
    is_json = writes_json and isinstance(dialogue.question.format, JsonFormat)
    for said, printed in reversed(corrections(text, transcript, question, misreads=profile.brief)):
        was = text[said.start : said.end]
        is_bare = is_json or text.lstrip().startswith(("{", "["))
        now = plain_digits(printed.quantity.value) if is_bare else printed.with_plain_sign
        text = text[: said.start] + now + text[said.end :]
        dialogue.context.note("figure", f"The reply says {was}, but {printed.text} is printed")
    if (
        profile.brief
        and not COMPUTES.search(question)
        and (misread := _misread_date(text, transcript))
    ):
        text = text.replace(*misread)
        dialogue.context.note("figure", "The reply says {}, but {} is printed".format(*misread))
    if text == reply.text:
        return reply
    return replace(reply, message=replace(reply.message, parts=(text,)))


def corrections(
    reply: str, transcript: str, question: str, *, misreads: bool
) -> list[tuple[Quantity, PrintedFigure]]:
    """Each miscopied figure of `reply`, with the printed one that it stands for.

    A lost sign, scale word, currency or group of digits is always corrected. One wrong digit is
    corrected only with `misreads`, since a strong model may see better than the OCR engine.
    """
    if COMPUTES.search(question) or re.search(r"\d ?[+×*=] ?\D?\d", reply):
        return []
    figures, asked = _printed_figures(transcript), topic(question)
    given = {quantity.value for quantity in find_quantities(question)}
    found, end = [], 0
    for said in find_quantities(reply):
        written, lead, end = reply[said.start : said.end], reply[end : said.start], said.end
        if said.relation != "=" or said.value in given or not re.search(r"\d", written):
            continue
        if written.isdigit() and (COUNTING.search(question) or len(written) == 1):
            continue
        own = topic(re.split(r"[,;.\n]|\band\b", lead)[-1])
        labelled = _best_labelled(figures, own) or _best_labelled(figures, asked)
        alike = [f for f in labelled if _same_size(said, f.quantity)]
        alike = alike or [f for f in figures if _same_size(said, f.quantity)]
        if written.isdigit():  # a small whole number matches by chance
            alike = [f for f in alike if f in labelled]
        if alike and DIRECTED.search(question):
            continue
        if not alike and not asked_unit(question) and asked_scale(question) == 1:
            alike = [f for f in labelled if _miscopied(written, said, f, misreads)]
        signed_elsewhere = any(f.quantity.value == said.value for f in figures)
        if said.value < 0 and not (misreads or signed_elsewhere):  # OCR often loses a minus
            alike = [f for f in alike if f.quantity.value < 0]
        agrees = any(f.quantity.to(said.unit) == said.value for f in alike)
        if not agrees and len({f.quantity.value for f in alike}) == 1:
            found.append((said, alike[0]))
    return found


def _misread_date(reply: str, transcript: str) -> tuple[str, str] | None:
    """The reply's date and the page's, if each has just one and they are different days."""
    said, printed = find_dates(reply), [d for d in find_dates(transcript) if d.readings]
    if len(said) != 1 or len({tuple(each.readings) for each in printed}) != 1:
        return None
    if set(said[0].readings) & set(printed[0].readings):
        return None
    return reply[said[0].start : said[0].end], transcript[printed[0].start : printed[0].end]


def _printed_figures(transcript: str) -> list[PrintedFigure]:
    figures, above = [], set[str]()
    for row in transcript.splitlines():
        quantities = find_quantities(row)
        words = {word for word in topic(row) if word[0].isalpha()}
        for quantity in quantities:
            text = row[quantity.start : quantity.end]
            if quantity.exact is not None and re.search(r"\d", text):
                figures.append(PrintedFigure(quantity, text, (words - topic(text)) or above))
        above = set() if quantities else words
    return figures


def _best_labelled(figures: list[PrintedFigure], words: set[str]) -> list[PrintedFigure]:
    most = max((len(figure.label & words) for figure in figures), default=0)
    return [figure for figure in figures if len(figure.label & words) == most > 0]


def _same_size(said: Quantity, printed: Quantity) -> bool:
    """Whether they differ at most in sign or currency."""
    comparable = (said.is_money and printed.is_money) or printed.to(said.unit) == printed.value
    return comparable and said.value.copy_abs() == printed.value.copy_abs()


def _miscopied(written: str, said: Quantity, printed: PrintedFigure, misreads: bool) -> bool:
    both_money = said.is_money and printed.quantity.is_money
    if not both_money and len({said.unit, printed.quantity.unit} - {None}) > 1:
        return False  # a conversion
    a, b = (re.sub(r"\D", "", text) for text in (written, printed.text))
    groups = re.findall(r"\d+", printed.text)
    parts = {"".join(part) for n in range(1, len(groups)) for part in (groups[:n], groups[n:])}
    lost_scale = printed.quantity.scale > said.scale
    if (a == b and lost_scale) or (a in parts and len(groups) > 2):
        return True
    if not misreads or len(b) < 3:
        return False
    shared = sum(block.size for block in SequenceMatcher(None, a, b).get_matching_blocks())
    return a == b or (len(a) > 1 and a in parts) or shared >= max(len(a), len(b), 4) - 1
