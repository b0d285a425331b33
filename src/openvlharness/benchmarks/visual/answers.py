"""Parsing letters, counts and numbers from replies, by each visual benchmark's published rule."""

from __future__ import annotations

import math
import re

from openvlharness.agents.output import extract_tagged_answer
from openvlharness.base.numerals import NUMBER_WORDS
from openvlharness.base.parsing import after_reasoning
from openvlharness.benchmarks.replies import (
    MINUS_SIGN,
    SIGNED_NUMBER,
    THOUSANDS_COMMA,
    prediction_text,
)

# For `parse_choice`.
PUNCTUATION = re.compile(r"[.()\[\],:;!*#{}]")
TAIL_TOKENS = 4
ANSWER_PREFIX = r"\b(?i:answer(?: is)?)[\s:*`(\[]{1,9}"
# Such as "B.", "(B)" and "**B**", or a letter that ends its line.
OPTION_LABEL = r"\b([A-Z])(?:[.:)\]*`]|[ \t]*$)"

# The published counting rule, unlike `last_boxed`, takes an empty box and skips nested braces.
COUNT_BOX = re.compile(r"\\boxed\{([^{}]*)\}")
MAX_COUNT = 2**53

# For `parse_spatial_choice`.
TAIL_LINES = 6
WORD_END = r"(?![A-Za-z0-9])"
CAPITAL_LETTER = re.compile(rf"(?<![A-Za-z0-9])[A-F]{WORD_END}")
TAGGED_LETTER_PATTERNS = (
    rf"<answer>\s*([A-F]){WORD_END}",
    r"(?<![A-Za-z0-9'’])([A-F])\s*</(?:answer|think)>",
)
LETTER_LINE = r"[\s*_`#>(\[{]*([A-F])[\s*_`)\]}.:]*$|([A-F])[.:)\]-] "
STATED_LETTER = rf"(?:\banswer(?:\s+is)?\b|答案[是为]?)[\s:：=*_`(\[{{\"']*([A-F]){WORD_END}"
# A capital "A" can be the article only where a sentence starts.
MAYBE_ARTICLE = re.compile(r"(?:(^|[.!?:>)])([\s*_\"'-]{0,9})A|\ba)(?= +(\w+))", re.MULTILINE)
# "A" is a letter, not the article, before a vowel, a verb ending in -s, or one of these words.
AFTER_A_LETTER = re.compile(
    r"[aeio]\w*|\w*[^\Wsua]s|has|was|because|since|would|could|should|might|must|will|can|may|best"
    r"|based|due|given|for|with|but|which|that|the|not|here|to|from|then|so|correctly|[b-f]"
)

# For `parse_spar_number`.
SMALL_NUMBER_WORD = re.compile(
    rf"\b({'|'.join(w for w in NUMBER_WORDS if NUMBER_WORDS[w] <= 20)})\b", re.I | re.ASCII
)
NUMBER_LIST = re.compile(rf"\[\s*({SIGNED_NUMBER})(?:\s*,\s*{SIGNED_NUMBER})+\s*\]")


def parse_choice(reply: str, options: dict[str, str]) -> str | None:
    """Parse the chosen option letter from a reply, trying its `<answer>` tag first, or None."""
    reply = prediction_text(reply)
    for text in filter(None, (extract_tagged_answer(reply), reply)):
        letter = (
            _letter_near_end(text, options)
            or _letter_near_end(text.replace("`", " "), options)
            or _leading_letter(text, options)
            or _letter_by_option_text(text, options)
        )
        if letter:
            return letter
    return None


def _letter_near_end(text: str, options: dict[str, str]) -> str | None:
    """The only option letter in a text, if it is among the last few tokens."""
    tokens = PUNCTUATION.sub(" ", text).split()
    named = [letter for letter in options if letter in tokens]
    is_near_end = len(named) == 1 and tokens.index(named[0]) >= len(tokens) - TAIL_TOKENS
    return named[0] if is_near_end else None


def _leading_letter(text: str, options: dict[str, str]) -> str | None:
    """The option letter that opens a reply, unless the reply also proposes another letter."""
    opening = re.match(rf"(?:[^\n.]{{0,20}}{ANSWER_PREFIX}|[\s#*`(\[]*){OPTION_LABEL}", text, re.M)
    others = set(re.findall(OPTION_LABEL, text, re.M))
    others.update(re.findall(rf"{ANSWER_PREFIX}([A-Z])\b", text))
    return opening[1] if opening and others & options.keys() == {opening[1]} else None


def _letter_by_option_text(text: str, options: dict[str, str]) -> str | None:
    """The letter of the only option whose text appears in a short reply."""
    if len(text) > 2 * sum(map(len, options.values())):
        return None
    named = [letter for letter, option in options.items() if option.lower() in text.lower()]
    return named[0] if len(named) == 1 else None


def parse_count(reply: str) -> int | None:
    r"""Parse a count: the last number in the reply's `\boxed{}`, or else in the whole reply."""
    text = prediction_text(reply)
    text = (COUNT_BOX.findall(text) or [text])[-1]
    numbers = re.findall(rf"{MINUS_SIGN}\d+(?:\.\d+)?", THOUSANDS_COMMA.sub("", text))
    number = float(numbers[-1]) if numbers else -1.0
    return int(number) if 0 <= number < MAX_COUNT and number.is_integer() else None


def parse_spatial_choice(reply: str, option_a: str = "") -> str | None:
    """Parse the chosen letter from A to F, by the rules of the spatial benchmarks, or None.

    `option_a` is the first word of option A. Before that word, "A" is a label and not the article.
    """
    text = _without_articles(prediction_text(reply), option_a.lower())
    for pattern in TAGGED_LETTER_PATTERNS:
        if match := re.search(pattern, text, re.IGNORECASE):
            return match[1].upper()
    lines = [line.strip() for line in after_reasoning(text).splitlines() if line.strip()]
    for line in reversed(lines[-TAIL_LINES:]):
        if re.match(r"option\s+[A-F]\s*:", line, re.IGNORECASE):
            continue
        if match := re.match(LETTER_LINE, line, re.IGNORECASE):
            return (match[1] or match[2]).upper()
        if letter := _only_capital(line):
            return letter
    if match := re.search(STATED_LETTER, text, re.IGNORECASE):
        return match[1].upper()
    return _only_capital(text)


def _without_articles(text: str, option_a: str) -> str:
    """Replace the article "a" with "one", so that it is not taken for option A."""

    def replace_article(match: re.Match[str]) -> str:
        following = match[3].lower()
        is_letter = following == option_a or AFTER_A_LETTER.fullmatch(following)
        return match[0] if is_letter else f"{match[0][:-1]}one"

    return MAYBE_ARTICLE.sub(replace_article, text)


def _only_capital(text: str) -> str | None:
    letters = set(CAPITAL_LETTER.findall(text))
    return letters.pop() if len(letters) == 1 else None


def parse_spar_number(reply: str) -> float | None:
    """Parse a SPAR-Bench number: the one in `<answer>`, or else the reply's last number."""
    text = prediction_text(reply)
    text = SMALL_NUMBER_WORD.sub(lambda word: str(NUMBER_WORDS[word[0].lower()]), text)
    text = THOUSANDS_COMMA.sub("", NUMBER_LIST.sub(r" \1 ", text))
    tagged = re.findall(rf"(?i)<answer>\s*({SIGNED_NUMBER})", text)
    numbers = tagged[:1] or re.findall(SIGNED_NUMBER, text)  # the last is after any </think>
    return number if numbers and math.isfinite(number := float(numbers[-1])) else None


def parse_single_yes_no(text: str) -> str | None:
    """Return "Yes" or "No" if the text contains exactly one of the two words, or else None."""
    words = {"yes", "no"}.intersection(re.findall(r"[^\W_]+", text.lower()))
    return words.pop().title() if len(words) == 1 else None
