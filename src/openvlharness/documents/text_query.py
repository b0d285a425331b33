"""Questions that a search of the whole text settles: "does it mention", "which page", "how many
times" and "how many pages", and questions about something that is nowhere in it.
"""

from __future__ import annotations

import difflib
import re
import unicodedata
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from pathlib import PurePath
from typing import Literal

from openvlharness.base.text import pluralize
from openvlharness.documents.passages import (
    DOCUMENT_WORDS,
    UNSPACED_LETTER,
    is_english,
    query_terms,
    search_terms,
    split_words,
    stem,
)
from openvlharness.documents.sentences import page_sentences, rank_sentences
from openvlharness.media.document import DocumentPage, PageText
from openvlharness.media.image import Image
from openvlharness.trajectory.sources import DerivedAnswer, Source

MentionKind = Literal["whether", "pages", "files", "times"]

MAX_LITERAL_WORDS = 5
MIN_MISSPELLING_SIMILARITY = 0.8

_FILE = (
    rf"(?:{DOCUMENT_WORDS}|contracts?|leases?|agreements?|letters?|manuals?|books?|articles?"
    r"|invoices?|receipts?|forms?|folder|screenshots?|polic(?:y|ies)|statements?|one)"
)
_INPUT = rf"(?:it|this|they|(?:(?:any of )?(?:the|these|my)|this|any)(?: whole| entire)? {_FILE})"
_WITHIN = rf"(?: (?:anywhere|at all|ever|in total|(?:in|on|across|throughout) {_INPUT}))*"
_MENTIONS = r"(?:mentions?|names?|(?P<topic>contains?|includes?|refers? to|talks? about|lists?"
_MENTIONS += r"|discuss(?:es)?|describes?|covers?|explains?|says? anything about|has|have|shows?))"
_MENTIONED = r"(?:mentioned|named|appears?|occurs?|(?P<topic>listed|referred to|referenced|used"
_MENTIONED += r"|discussed|described|covered|explained|found))"
_PHRASE, _BE = r"(?P<phrase>.+?)", "(?:is|are|was|were|does|do)"
_WHICH = {"pages": "(?:on |in )?(?:which|what) pages?", "files": rf"(?:in )?(?:which|what) {_FILE}"}
MENTION_FORMS: tuple[tuple[MentionKind, str], ...] = (
    ("whether", rf"(?:does|do|did) {_INPUT}(?: ever)? {_MENTIONS} {_PHRASE}"),
    ("whether", rf"(?:is|are) there (?:any |a )?(?:mentions?|references?) (?:of|to) {_PHRASE}"),
    ("whether", rf"{_BE} {_PHRASE}(?: ever)? {_MENTIONED}"),
    ("times", rf"how (?:many times|often) (?:does|do) {_INPUT} (?:mention|use|say) {_PHRASE}"),
    ("times", rf"how (?:many times|often) {_BE} {_PHRASE} {_MENTIONED}"),
    ("pages", rf"{_WHICH['pages']} {_MENTIONS} {_PHRASE}"),
    ("pages", rf"(?:{_WHICH['pages']}|where) {_BE} {_PHRASE} {_MENTIONED}"),
    ("pages", rf"{_WHICH['pages']} (?P<topic>is|are|can i find) (?:about )?{_PHRASE}(?: on)?"),
    ("files", rf"{_WHICH['files']} {_MENTIONS} {_PHRASE}"),
    ("files", rf"{_WHICH['files']} {_BE} {_PHRASE} {_MENTIONED}"),
)
PAGE_COUNT = re.compile(
    rf"(?:how many pages(?: long)?(?: (?:is|are)(?: there)?(?: {_INPUT})?| (?:does|do) {_INPUT} "
    rf"(?:have|contain))?|(?:what is )?(?:the )?(?:total )?(?:page count|number of pages)"
    rf"(?: of {_INPUT})?){_WITHIN}",
    re.IGNORECASE,
)
QUOTED_PHRASE = re.compile(
    r"(?:the (?:word|term|phrase|name) )?[\"“'‘«](.+)[\"”'’»]|the (?:word|term|phrase|name) (.+)",
    re.IGNORECASE,
)
# With one of these, a phrase is a claim, a choice or a whole category, and not words to look for.
NOT_LITERAL = re.compile(
    r"\b(?:any|anything|anyone|some|or|and|not|no|that|whether|if|how|what|who|when|why|first|last"
    r"|more|most|only|other|all|every|each)\b|,",
    re.IGNORECASE,
)
# A document shows these without printing the word for them.
UNLABELLED = frozenset(
    search_terms(
        "title author writer name date day month year time address street city town state country "
        "place location company business firm organisation organization shop store merchant vendor "
        "supplier seller buyer customer client person people sender recipient party publisher "
        "topic subject purpose theme idea point summary conclusion heading headline header footer "
        "language type kind currency logo brand signature sign phone telephone email website url "
        "link number amount price cost value money item product main full first last largest "
        "smallest highest lowest biggest top bottom written write say issued made sent published "
        "table figure chart graph diagram photo picture word line section chapter paragraph"
    )
)
VALUE_QUESTION = re.compile(
    r"(?:what|how much|how long|when)(?:'s| is| are| was| were) the (?P<subject>[\w -]+)", re.I
)
PROPER_NAME = re.compile(r"(?<=[a-z,] )[A-Z][a-z]{3,}\b")


@dataclass(frozen=True)
class MentionQuery:
    """A question about whether, where or how often a phrase occurs."""

    kind: MentionKind
    phrase: str
    exact: bool
    """Whether the phrase is a name or is quoted, so that no other wording would count."""
    literal: bool
    """Whether finding the phrase's words answers the question, as opposed to finding its topic."""

    @classmethod
    def parse(cls, question: str) -> MentionQuery | None:
        question = _bare(question)
        for kind, form in MENTION_FORMS:
            if not (match := re.fullmatch(form + _WITHIN, question, re.IGNORECASE)):
                continue
            if quoted := QUOTED_PHRASE.fullmatch(match["phrase"]):
                return cls(kind, quoted[1] or quoted[2], exact=True, literal=True)
            phrase = re.sub(r"(?i)^(?:an?|the) ", "", match["phrase"])
            is_short = len(phrase.split()) <= MAX_LITERAL_WORDS and not NOT_LITERAL.search(phrase)
            is_name = is_short and not any(word[0].islower() for word in phrase.split())
            if not UNLABELLED.issuperset(search_terms(phrase)) or is_name:
                is_literal = is_short and not match.groupdict().get("topic")
                return cls(kind, phrase, is_name, is_name or is_literal)
        return None

    def count_in(self, text: str, *, inflected: bool = True) -> int:
        """Count the phrase in a text, ignoring case, accents, and unless told not to, plurals."""
        if UNSPACED_LETTER.search(self.phrase):
            return "".join(text.split()).count("".join(self.phrase.split()))
        wanted, words = split_words(self.phrase), split_words(text)
        if inflected:
            wanted, words = [*map(_singular, wanted)], [*map(_singular, words)]
        starts = (index for index, word in enumerate(words) if wanted[:1] == [word])
        return sum(words[start : start + len(wanted)] == wanted for start in starts)


def answer_page_count(question: str, images: Sequence[Image]) -> DerivedAnswer | None:
    """Answer "how many pages", counting also those of a PDF that were not selected."""
    if not PAGE_COUNT.fullmatch(_bare(question)):
        return None
    counts = Counter(image.file for image in images if not image.pdf)
    for image in images:
        if image.pdf:
            counts[image.file] = image.pdf.file.page_count
    details = (f"{PurePath(file).name} has {pluralize(n, 'page')}" for file, n in counts.items())
    sources = tuple(map(Source, counts))
    return DerivedAnswer(str(counts.total()), "measured", sources, f"{'; '.join(details)}.")


def answer_mention(
    query: MentionQuery,
    pages: Sequence[DocumentPage],
    texts: Mapping[Image, PageText],
    *,
    complete: bool,
) -> DerivedAnswer | None:
    """Answer a mention query from the text that some pages visibly show.

    `texts` is all the input. `complete` says that all of it was readable, and that `pages` include
    every page whose text has the phrase.
    """
    found = [page for page in pages if query.count_in(page.text)]
    if not found:
        return _answer_unmentioned(query, texts) if complete and not pages else None
    terms = search_terms(query.phrase)
    ranked = (rank_sentences(page_sentences(page), terms) for page in found)
    sources = tuple(sentence.source for sentences in ranked for sentence in sentences[:1])
    where = f"'{query.phrase}' is printed on {len(found)} of {pluralize(len(texts), 'page')}."
    if query.kind == "whether":  # "does it include parking?" is not settled by the word "parking"
        return DerivedAnswer("Yes", "measured", sources, where) if query.literal else None
    is_checked = complete and query.literal
    if query.kind == "times":
        count = sum(query.count_in(page.text, inflected=not query.exact) for page in found)
        text = str(count)
    elif query.kind == "files":
        text = ", ".join(dict.fromkeys(PurePath(page.image.file).name for page in found))
    else:
        several_files = len({image.file for image in texts}) > 1
        text = ("; " if several_files else ", ").join(
            page_name(p.image.original, several_files) for p in found
        )
    return DerivedAnswer(text, "measured" if is_checked else "unchecked", sources, where)


def page_name(image: Image, with_file: bool) -> str:
    """Return a page's number, or else its file's name and its number."""
    return PurePath(image.name).name if with_file else str(image.origin.page or 1)


def _answer_unmentioned(
    query: MentionQuery, texts: Mapping[Image, PageText]
) -> DerivedAnswer | None:
    """Answer for a phrase that is on no page, unless its words, or similar ones, are there."""
    text = "\n".join(page.text for page in texts.values())
    if not (
        query.literal and (is_english(text) or (query.exact and _same_script(query.phrase, text)))
    ):
        return None
    words = [word for word in split_words(query.phrase) if search_terms(word)]
    missing = _missing_words(words, text)
    if not missing or (missing != words and not query.exact):
        return None
    explanation = f"'{query.phrase}' is on none of the {_searched(texts)}."
    if query.kind in ("whether", "times"):
        return DerivedAnswer("No" if query.kind == "whether" else "0", "measured", (), explanation)
    return DerivedAnswer("", "not_found", (), explanation)


def answer_absent(question: str, texts: Mapping[Image, PageText]) -> DerivedAnswer | None:
    """Return `not_found` if the question's subject, or a name in it, is nowhere in English text.

    `texts` must be all of the input, and all readable.
    """
    text = "\n".join(page.text for page in texts.values())
    if not (is_english(question) and is_english(text)):
        return None
    looked_for = []
    if match := VALUE_QUESTION.fullmatch(_bare(question)):
        terms = set(query_terms(match["subject"])) - UNLABELLED
        words = [word for word in split_words(match["subject"]) if stem(word) in terms]
        looked_for = words if _missing_words(words, text) == words else []
    names = [name for name in PROPER_NAME.findall(question) if query_terms(name)]
    if not looked_for and len(names) < len(question.split()) / 3:  # not in Title Case
        names = [name for name in names if stem(name.lower()) not in UNLABELLED]
        file_names = " ".join({image.file for image in texts})
        looked_for = _missing_words(names, f"{text} {file_names}")
    if not looked_for:
        return None
    listed = " or ".join(f"'{word}'" for word in looked_for)
    return DerivedAnswer(
        "", "not_found", (), f"Nothing about {listed} is on the {_searched(texts)}."
    )


def _missing_words(words: Collection[str], text: str) -> list[str]:
    """Return the words that a text lacks in any form: inflected, misspelt or run into another."""
    vocabulary = set(split_words(text))
    stems, joined = set(map(stem, vocabulary)), " ".join(vocabulary)

    def is_present(word: str) -> bool:
        return (
            stem(word) in stems
            or ((len(word) > 3 or not word.isascii()) and word in joined)
            or (
                len(word) > 4
                and bool(difflib.get_close_matches(word, vocabulary, 1, MIN_MISSPELLING_SIMILARITY))
            )
        )

    return [word for word in words if not any(map(is_present, split_words(word)))]


def _same_script(phrase: str, text: str) -> bool:
    """Whether most of a text is in a phrase's script. If not, a name would be spelt otherwise."""
    scripts = Counter(
        unicodedata.name(c, "").partition(" ")[0] for c in text[:20_000] if c.isalpha()
    )
    own = {unicodedata.name(c, "").partition(" ")[0] for c in phrase if c.isalpha()}
    return not own or 2 * sum(scripts[script] for script in own) > scripts.total()


def _searched(texts: Mapping[Image, PageText]) -> str:
    return f"{pluralize(len(texts), 'page')} searched"


def _singular(word: str) -> str:
    """Undo a regular English plural. It need only give both forms of a noun the same result."""
    if word.endswith("ies"):
        return f"{word[:-3]}y"
    if word.endswith(("sses", "xes", "ches", "shes")):
        return word[:-2]
    return word[:-1] if len(word) > 3 and word[-1] == "s" and word[-2] != "s" else word


def _bare(question: str) -> str:
    return " ".join(question.split()).rstrip("?.! ")
