"""Correcting the figures in a model's reply that it miscopied from the OCR transcript."""

from __future__ import annotations

import re
from collections.abc import Set
from dataclasses import dataclass, replace
from difflib import SequenceMatcher

from openvlharness.agents.guided.query import contains, word_pattern
from openvlharness.agents.output import JsonFormat
from openvlharness.agents.strategy import ConversationState
from openvlharness.base.dates import find_dates
from openvlharness.base.numerals import format_decimal
from openvlharness.base.numeric_answer import COUNTING_QUESTION, requested_scale, requested_unit
from openvlharness.base.parsing import content_stems
from openvlharness.base.quantities import Quantity, find_quantities
from openvlharness.models.types import ModelReply


@dataclass(frozen=True)
class PrintedFigure:
    """A number in an OCR transcript, with its text as printed and the words that label it."""

    quantity: Quantity
    text: str
    label: set[str]
    """The words of its row, or of the row above if it stands alone."""

    @property
    def with_plain_sign(self) -> str:
        """The printed text, with a leading minus in place of parentheses or a trailing minus."""
        if self.quantity.value >= 0 or "cr" in self.text.lower():
            return self.text
        return "-" + re.sub(r"(?i)[-−–‐‑‒﹣－()]|^minus|^negative", "", self.text).strip()


def correct_figures(
    reply: ModelReply, transcript: str, question: str, state: ConversationState
) -> ModelReply:
    """Replace the numbers and dates that a reply miscopied from the transcript by those printed."""
    if not transcript.strip() or contains(word_pattern("calculation"), question.lower()):
        return reply  # a calculated answer need not be printed
    profile, text = state.profile, reply.text
    writes_json = profile.writes_json or profile.calls_tools
    is_json = writes_json and isinstance(state.question.format, JsonFormat)
    corrections = _corrections(text, transcript, question, fix_digits=profile.brief)
    for stated, printed in reversed(corrections):
        old = text[stated.start : stated.end]
        is_bare = is_json or text.lstrip().startswith(("{", "["))
        new = format_decimal(printed.quantity.value) if is_bare else printed.with_plain_sign
        text = text[: stated.start] + new + text[stated.end :]
        state.context.note("figure", f"The reply says {old}, but {printed.text} is printed")
    if profile.brief and (misread := _misread_date(text, transcript)):
        text = text.replace(*misread)
        state.context.note("figure", "The reply says {}, but {} is printed".format(*misread))
    if text == reply.text:
        return reply
    return replace(reply, message=replace(reply.message, parts=(text,)))


def _corrections(
    reply: str, transcript: str, question: str, *, fix_digits: bool
) -> list[tuple[Quantity, PrintedFigure]]:
    """Pair each miscopied figure of a reply with the printed figure that it stands for.

    A lost sign, scale word, currency or group of digits is always corrected. One wrong digit is
    corrected only with `fix_digits`, since a strong model may read better than the OCR engine.
    """
    if re.search(r"\d ?[+×*=] ?\D?\d", reply):
        return []
    figures, topic = _printed_figures(transcript), content_stems(question)
    asked_values = {quantity.value for quantity in find_quantities(question)}
    asks_conversion = requested_unit(question) or requested_scale(question) != 1
    found, end = [], 0
    for stated in find_quantities(reply):
        written, lead, end = reply[stated.start : stated.end], reply[end : stated.start], stated.end
        if stated.relation != "=" or stated.value in asked_values or not re.search(r"\d", written):
            continue
        if written.isdigit() and (COUNTING_QUESTION.search(question) or len(written) == 1):
            continue
        lead_words = content_stems(re.split(r"[,;.\n]|\band\b", lead)[-1])
        labelled = _best_labelled(figures, lead_words) or _best_labelled(figures, topic)
        candidates = [f for f in labelled if _same_magnitude(stated, f.quantity)]
        candidates = candidates or [f for f in figures if _same_magnitude(stated, f.quantity)]
        if written.isdigit():  # an integer may match an unrelated figure by chance
            candidates = [f for f in candidates if f in labelled]
        if candidates and contains(word_pattern("implied_sign"), question.lower()):
            continue
        if not candidates and not asks_conversion:
            candidates = [f for f in labelled if _is_miscopied(written, stated, f, fix_digits)]
        signed_elsewhere = any(f.quantity.value == stated.value for f in figures)
        if stated.value < 0 and not (fix_digits or signed_elsewhere):  # OCR often loses a minus
            candidates = [f for f in candidates if f.quantity.value < 0]
        agrees = any(f.quantity.to(stated.unit) == stated.value for f in candidates)
        if not agrees and len({f.quantity.value for f in candidates}) == 1:
            found.append((stated, candidates[0]))
    return found


def _misread_date(reply: str, transcript: str) -> tuple[str, str] | None:
    """Return the reply's date and the transcript's, if each has exactly one and they differ."""
    stated, printed = find_dates(reply), [d for d in find_dates(transcript) if d.readings]
    if len(stated) != 1 or len({tuple(each.readings) for each in printed}) != 1:
        return None
    if set(stated[0].readings) & set(printed[0].readings):
        return None
    return reply[stated[0].start : stated[0].end], transcript[printed[0].start : printed[0].end]


def _printed_figures(transcript: str) -> list[PrintedFigure]:
    figures, above = [], set[str]()
    for row in transcript.splitlines():
        quantities = find_quantities(row)
        words = {word for word in content_stems(row) if word[0].isalpha()}
        for quantity in quantities:
            text = row[quantity.start : quantity.end]
            if quantity.exact is not None and re.search(r"\d", text):
                label = (words - content_stems(text)) or above
                figures.append(PrintedFigure(quantity, text, label))
        above = set() if quantities else words
    return figures


def _best_labelled(figures: list[PrintedFigure], words: Set[str]) -> list[PrintedFigure]:
    """Return the figures whose labels have the most words in common with `words`."""
    best = max((len(figure.label & words) for figure in figures), default=0)
    return [figure for figure in figures if len(figure.label & words) == best > 0]


def _same_magnitude(stated: Quantity, printed: Quantity) -> bool:
    """Whether two quantities differ at most in sign or currency."""
    comparable = (stated.is_money and printed.is_money) or printed.to(stated.unit) == printed.value
    return comparable and stated.value.copy_abs() == printed.value.copy_abs()


def _is_miscopied(written: str, stated: Quantity, printed: PrintedFigure, fix_digits: bool) -> bool:
    """Whether a reply's figure is a printed one that lost its scale word or some of its digits.

    With `fix_digits`, one wrong digit also counts.
    """
    both_money = stated.is_money and printed.quantity.is_money
    if not both_money and len({stated.unit, printed.quantity.unit} - {None}) > 1:
        return False  # the reply converts the unit
    a, b = (re.sub(r"\D", "", text) for text in (written, printed.text))
    groups = re.findall(r"\d+", printed.text)
    parts = {"".join(part) for n in range(1, len(groups)) for part in (groups[:n], groups[n:])}
    lost_scale = printed.quantity.scale > stated.scale
    if (a == b and lost_scale) or (a in parts and len(groups) > 2):
        return True
    if not fix_digits or len(b) < 3:
        return False
    shared = sum(block.size for block in SequenceMatcher(None, a, b).get_matching_blocks())
    return a == b or (len(a) > 1 and a in parts) or shared >= max(len(a), len(b), 4) - 1
