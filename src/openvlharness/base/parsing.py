"""Parsing model replies: reasoning tags, code blocks, boxed and stated answers, and verdicts."""

from __future__ import annotations

import re
import unicodedata
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from typing import Any, Literal, NamedTuple, TypeVar

from openvlharness.base.numerals import NUMBER_WORDS
from openvlharness.base.text import json_spans

REASONING_BLOCK = re.compile(
    r"(?is)<think(?:ing)?>.*?(?:</think(?:ing)?>|\Z)|<perception>.*?(?:</perception>|\Z)"
)
# By the `fences` argument of `code_blocks`.
CODE_BLOCK_PATTERNS = {
    "lenient": re.compile(
        r"(?ms)(?<!`)(`{3,}+)[ \t]*+([\w+-]*+)[^\S\n]*+\n(.*?)(?:^[^\S\n]*+\1|\1\s*+\Z|\Z)"
    ),
    "strict": re.compile(
        r"(?ms)^[ \t]*+(`{3,}+)([\w+-]*+)[ \t]*+$(.*?)(?:^[ \t]*+\1[ \t]*+$|(\Z))"
    ),
    "inline": re.compile(r"(?s)(```)[ \t]*+([\w+#.-]*+)[ \t]*+\r?\n?(.*?)```"),
}
BOX_OPENING = re.compile(r"\\boxed\s*\{")

ANSWER_MARKER = re.compile(
    r"\banswer(?: to (?:the|this|your) question)?\s*(?:[:=：]|(?:is|would be|should be|must be)\b:?"
    r"|\n|- )(?!\s*not\b)|答案\s*[是为:：]+"
    r"|\b(?:correct|best|final|right) (?:option|choice)\s*(?::|is\b:?)",
    re.IGNORECASE,
)
CORRECTION = re.compile(
    r"\b(?:wait|actually|correction|i mean|on (?:second|closer) \w+|looking again|recounting)\b",
    re.IGNORECASE,
)
UNSURE = re.compile(
    r"\b(?:can ?not|can't|unable to|impossible to|hard to|difficult to|no way to|not possible to)"
    r" (?:be |\w+ly )?(?:tell|say|determine|know|answer|count|sure|certain)"
    r"|\b(?:not sure|unsure|unclear|no idea|don't know|do not know|not enough information)\b",
    re.IGNORECASE,
)
NEGATIONS = frozenset(
    "no not never neither nor none nothing nobody without cannot cant isnt arent wasnt werent "
    "dont doesnt didnt hasnt havent".split()
)
ARTICLES = ("a", "an", "the")
# Filler words that surround an answer without being part of it.
FILLER_WORDS = frozenset(
    """
    about according all also am any anywhere appear appears are as at based be because been but by
    called can clearly contain contains could definitely did do does for from had has have here how
    i image in indeed is it its just likely look looks many me much of on one photo photograph
    picture present probably reads said says scene see seem seems seen show shown shows side since
    so some tell than that thats their there theres these they think this those to video visible
    was we were what where which while who with would yes you
    """.split()
)
WORD = re.compile(
    r"(?:(?<!\w)-)?\d+(?>(?:[.,]\d+)*)|[\u3040-\u9fff]|[^\W\d_\u3040-\u9fff]++(?:[+#]++(?!\w))?"
    r"|[\u0900-\u0e7f]"  # vowel signs, which are not letters to `re`
)


def strip_reasoning(reply: str) -> str:
    """Remove a reply's `<think>`, `<thinking>` and `<perception>` blocks, closed or not.

    A closing tag without an opening one ends a block that the chat template opened.
    """
    return re.split("(?i)</think(?:ing)?>", REASONING_BLOCK.sub("", reply))[-1].strip()


def after_reasoning(reply: str) -> str:
    """The text after a reply's last `</think>`, unchanged.

    Use it instead of `strip_reasoning` for code and data, where an opening tag may be content.
    """
    return reply.rpartition("</think>")[2]


class CodeBlock(NamedTuple):
    """A fenced Markdown code block."""

    language: str
    """The label after the opening fence, in lower case. Empty if there is none."""
    code: str


def code_blocks(
    text: str, fences: Literal["lenient", "strict", "inline"] = "lenient"
) -> list[CodeBlock]:
    """Find the fenced Markdown code blocks in a text, in order.

    Args:
        text: A model's reply.
        fences: Where a fence may stand. With "lenient", the opening fence ends its line and the
            last block may be unclosed, as in a truncated reply. With "strict", each fence is alone
            on its line. With "inline", any two fences make a block, as in benchmarks' scorers.
    """
    return [
        CodeBlock(match[2].lower(), match[3])
        for match in CODE_BLOCK_PATTERNS[fences].finditer(text)
        if match.lastindex == 3  # the fourth group marks an unclosed strict block
    ]


def strip_fence(text: str) -> str:
    """Remove the Markdown code fence, and its language label, from around a whole text."""
    return re.sub(r"\A```(?:[\w+-]*+[ \t]*+\r?\n|json)?|```\Z", "", text.strip()).strip()


def last_boxed(text: str, *, strict: bool = False) -> str | None:
    r"""The content of the last LaTeX `\boxed{...}` that is closed and not empty, or None.

    With `strict`, an empty or unclosed last box gives None, whatever boxes come before it.
    """
    starts = [opening.end() for opening in BOX_OPENING.finditer(text)]
    ends = _closing_braces(text) if starts else {}
    contents = (text[at : ends.get(at, at)] for at in reversed(starts[-1:] if strict else starts))
    return next(filter(str.strip, contents), None)


def _closing_braces(text: str) -> dict[int, int]:
    """Map the position after each `{` to the position of its matching `}`."""
    ends, starts = {}, []
    for brace in re.finditer(r"[{}]", text):
        if brace[0] == "{":
            starts.append(brace.end())
        elif starts:
            ends[starts.pop()] = brace.start()
    return ends


def answer_passages(text: str) -> Iterator[str]:
    """Yield the parts of a reply that may hold its answer, most likely first.

    These are the text after each "Answer:" or self-correction, last first, and then the whole
    reply.
    """
    text = re.sub(r"(?<!\d )[*`]|[*`](?! \d)|__", "", text).strip()
    starts = [m.end() for pattern in (ANSWER_MARKER, CORRECTION) for m in pattern.finditer(text)]
    for start in sorted(starts, reverse=True)[:8]:
        if passage := text[start:].lstrip(" \n\t:,.!").partition("\n\n")[0]:
            yield passage
    yield text


def split_sentences(text: str) -> list[str]:
    return [part for part in re.split(r"(?<=[.!?])\s+|[\n。]", text) if part.strip()]


def tokenize(text: str) -> list[str]:
    """Tokenize text for comparison: lower case, no accents or articles, number words as digits."""
    text = unicodedata.normalize("NFKD", text.replace("&", " and ")).casefold()
    text = unicodedata.normalize("NFC", re.sub(r"[\u0300-\u036f'’]", "", text))
    found = list(WORD.finditer(text))
    # The "a" of "5A" is not an article.
    tokens = [
        m[0] for m in found if m[0] not in ARTICLES or text[m.start() - 1 : m.start()].isdigit()
    ]
    return [str(NUMBER_WORDS.get(word, word)) for word in tokens] or [match[0] for match in found]


def content_stems(text: str) -> set[str]:
    """Return the crudely stemmed content words of a text, so that plurals match singulars."""
    words = (word for word in tokenize(text) if word not in FILLER_WORDS)
    return {re.sub("(?<=..)(?:ies|es|s|e|y)$", "", word) for word in words}


def is_negated(before: str, after: str = "") -> bool:
    """Return whether the text around a candidate answer negates it: "not B", "B is wrong"."""
    lead = r"(?:not|n't|never|neither|nor|no|rather than|instead of|rule out|eliminate|except)"
    filler = r"(?:be|a|an|the|on|to|in|at|option|choice|think|it|is|it's|see|any)"
    return bool(
        re.search(rf"(?:\b|(?=n't)){lead}(?: {filler}){{0,4}} [(\"']?$", before[-60:], re.I)
        or re.match(r"[)\"']? (?:is|are) (?:wrong|incorrect|not\b|ruled out)|\)? isn't", after)
    )


def is_negated_by_tokens(before: Sequence[str]) -> bool:
    """Return whether the tokens before a candidate answer, as `tokenize` gives them, negate it."""
    expanded = ("not" if word in NEGATIONS and word.endswith("nt") else word for word in before)
    return is_negated(" ".join(expanded) + " ")


T = TypeVar("T")
MAX_REPLY_CHARACTERS = 20_000  # a verdict is near the start or the end
MIN_ECHO_CHARACTERS = 12  # a shorter response, such as "Yes", may also be the judge's own word

REPORTING_VERBS = (
    r"\b(?:says?|said|saying|writes?|wrote|states?|stated|claims?|claimed|reads|quotes?|contains?"
    r"|contained|includes?|included|adds|added|appends|appended|with"
    r"|(?<!my )response(?: is| was)?|candidate|reference(?: is)?|e\.g\.)"
    r"(?: that| this| the \w+)?"
)
REPORTED_SPEECH = re.compile(
    rf"(?i)(?:{REPORTING_VERBS}(?:[ ,*_]*|[*_]*:[\s*_]*)|\b(?:or|not|if)[ *_]+)[\"'`“]?\Z"
)
QUOTATION = re.compile(
    r"(?ims)<(response|reference|question)>.*?</\1>|^[ \t]*>[^\n]*"
    rf"|{REPORTING_VERBS}:\s*(?:```.*?(?:```|\Z)|\"\"\".*?(?:\"\"\"|\Z))"
    r"|(?P<marks>(?<!\w)\"(?=\S)[^\"]*\"|“[^“”]*”|(?<![\w`])`[^`\n]+`(?!`)"
    r"|(?<!\w)'(?=\S)(?:[^'\n]|'(?=\w))*'(?!\w))"
)
SENTENCE_START = r"(?:^|(?<=[.!;,][ ])|(?<=[.!][\"'”)][ ]))[^\w\n]{0,9}(?:\d\.[^\w\n]{1,4})?"
CONCLUDING = r"(?:(?:so|thus|hence|therefore|overall|my|the|final)\b[^\w\n]{1,4}){0,3}"
REASON = re.compile(r"(?im)^\W{0,9}(?:reason|reasoning|explanation)\W{0,3}:")
VERDICT_WORDS = re.compile(r"(?i)\b(?:verdict|grade|matches|(?:in)?correct)\W{0,4}[:：=]|<judge>")
DOUBT = re.compile(r"(?i)\b(?:but|however|wait|actually|although|unless)\b")


def ignoring_echo(parse: Callable[[str], T | None], response: str) -> Callable[[str], T | None]:
    """Wrap a verdict parser to ignore copies of the graded response that look like a verdict."""
    response = response.strip()
    if len(response) < MIN_ECHO_CHARACTERS or parse(response) is None:
        return parse
    return lambda reply: parse(reply.replace(response, "…"))


def verdict_text(reply: str) -> str:
    """Strip the reasoning from a judge's reply, and cut out the middle if it is very long."""
    text, half = strip_reasoning(reply).replace("\r\n", "\n"), MAX_REPLY_CHARACTERS // 2
    return text if len(text) <= MAX_REPLY_CHARACTERS else f"{text[:half]} … {text[-half:]}"


def unquoted_matches(pattern: str, text: str) -> list[re.Match[str]]:
    """Find the matches of a pattern in a judge's reply that are not quoted or reported speech.

    If the pattern has a group named `at`, only that group's position is checked.
    """
    quoted = _quotations(text)
    return [
        match
        for match in re.finditer(pattern, text, re.IGNORECASE | re.MULTILINE)
        if _is_unquoted(text, match.start("at" if "at" in match.re.groupindex else 0), quoted)
    ]


def parse_verdict(
    reply: str,
    labels: str,
    parse: Callable[[str], T | None],
    parse_unlabelled: Callable[[str], T | None] | None = None,
) -> T | None:
    """Parse a judge's verdict from its last `label: value`, or else its first or last line.

    Args:
        reply: The judge's reply.
        labels: A regular expression for the words that may introduce the verdict.
        parse: Returns the verdict that a text starts with, or None.
        parse_unlabelled: A stricter `parse`, for a line with no label.
    """
    text = verdict_text(reply)
    label = rf"(?P<at>{CONCLUDING}(?:{labels}))[*_\"'` ]{{0,4}}(?:[:：=]|(?<= )(?:is\b:?|[-–—] ))"
    labelled = unquoted_matches(rf"{SENTENCE_START}{label}\s*(?=(?P<value>.*))", text)
    if labelled:
        verdict, last = parse(labelled[-1]["value"]), labelled[-1]
        # After "verdict, then reasons", another verdict is ambiguous: a quotation or a correction.
        in_reasons = REASON.search(text, labelled[0].end(), last.start())
        if in_reasons and verdict != parse(labelled[0]["value"]) and "final" not in last[0].lower():
            return None
        return verdict
    parse = parse_unlabelled or parse
    lines = unquoted_matches(rf"^[^\w\n]*?(?:\b{CONCLUDING})?(?P<at>[^\s,].*)", text)
    ends = [line["at"] for line in lines if line.start() == 0 or line.end() == len(text)]
    verdicts = [verdict for line in ends if (verdict := parse(line)) is not None]
    if not verdicts or verdicts[0] != verdicts[-1]:
        return None
    is_retracted = parse(ends[-1]) is None and DOUBT.search(text)
    return None if is_retracted else verdicts[0]


def opening_word(text: str, words: Collection[str]) -> str | None:
    """Return which of `words` a text starts with as a complete statement, unlike in "no gap"."""
    alternatives = "|".join(word.replace("_", "[ _-]") for word in words)
    ending = r"[\s✅❌✓✔✗✘\ufe0f*]*$|[.,;:!。](?!\d)|\s+(?:[-–—(]|because\b)|\t"
    found = re.match(rf"(?i)\W*({alternatives})[*_\"'`”)\]]*(?:{ending})", text)
    if not found or DOUBT.search(text):
        return None
    if re.match(rf"(?i)\W*({alternatives})\b(\W*$| or )", text[found.end() :]):  # a list of choices
        return None
    return re.sub("[ -]", "_", found[1].lower())


def last_json_object(reply: str, key: str | None = None) -> dict[str, Any]:
    """Return the last unquoted JSON object in a reply, or the last with `key`; else `{}`."""
    text = verdict_text(reply)
    spans = list(json_spans(text))
    for start, end, _ in spans:  # mask JSON, whose quotation marks are not quotations
        text = f"{text[:start]}{'0' * (end - start)}{text[end:]}"
    quoted = _quotations(text)
    for start, _, value in reversed(spans):
        is_match = isinstance(value, dict) and (key is None or key in value)
        if is_match and _is_unquoted(text, start, quoted):
            return dict(value)
    return {}


def _quotations(text: str) -> list[range]:
    """Find the quoted spans in a judge's reply. A line wholly in quotation marks does not count."""
    return [
        range(*found.span())
        for found in QUOTATION.finditer(text)
        if not (found["marks"] and _is_whole_line(text, found))
    ]


def _is_whole_line(text: str, found: re.Match[str]) -> bool:
    before, after = text[: found.start()].rpartition("\n")[2], text[found.end() :].split("\n")[0]
    return "\n" not in found[0] and not (before + after).strip(" *.")


def _is_unquoted(text: str, position: int, quoted: Iterable[range]) -> bool:
    is_introduced = REPORTED_SPEECH.search(text, max(0, position - 60), position)
    return not is_introduced and not any(position in span for span in quoted)
