"""Questions that a search of the whole text settles: "does it mention", "which page", "how many
times" and "how many pages", and questions about something that is nowhere in it.
"""

from __future__ import annotations

import re
import unicodedata
from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import takewhile
from pathlib import PurePath
from typing import Literal

from openvlharness.base.text import pluralize
from openvlharness.documents.passages import (
    DOCUMENT_WORDS,
    UNSPACED_LETTER,
    is_english,
    query_terms,
    search_terms,
    similar_terms,
    split_words,
    stem,
)
from openvlharness.documents.sentences import QuotableSentence, page_sentences, rank_sentences
from openvlharness.media.document import DocumentPage, PageText
from openvlharness.media.image import Image
from openvlharness.trajectory.sources import DerivedAnswer, Source

MentionKind = Literal["whether", "pages", "files", "times"]

MAX_LITERAL_WORDS = 5
MIN_MISSING_SHARE = 0.3
# A sentence that the reranker scores higher may answer in other words. A missing word weighs more
# in the subject of "what is the ...?" than elsewhere, where it may be any verb.
MAX_SUBJECT_RELEVANCE, MAX_RELEVANCE = 1.0, -8.0

_FILE = (
    rf"(?:{DOCUMENT_WORDS}|contracts?|leases?|agreements?|letters?|manuals?|books?|articles?"
    r"|invoices?|receipts?|forms?|folder|screenshots?|polic(?:y|ies)|statements?|one)"
)
_INPUT = rf"(?:it|this|they|(?:(?:any of )?(?:the|these|my)|this|any)(?: whole| entire)? {_FILE})"
_WITHIN = rf"(?: (?:anywhere|at all|ever|in total|(?:in|on|across|throughout) {_INPUT}))*"
_MENTIONS = (
    r"(?:mentions?|names?|refers? to|says? (?:anything|something) about|(?P<topic>talks? about"
    r"|discuss(?:es)?|contains?|includes?|lists?|describes?|covers?|explains?|has|have|shows?"
    r"|deals? with))"
)
_MENTIONED = (
    r"(?:mentioned|named|appears?|occurs?|referred to|referenced"
    r"|(?P<topic>listed|used|discussed|described|covered|explained|found))"
)
_PHRASE, _BE = r"(?P<phrase>.+?)", "(?:is|are|was|were|does|do)"
_WHICH = {"pages": "(?:on |in )?(?:which|what) pages?", "files": rf"(?:in )?(?:which|what) {_FILE}"}
MENTION_FORMS: tuple[tuple[MentionKind, str], ...] = (
    ("whether", rf"(?:does|do|did) {_INPUT}(?: ever)? {_MENTIONS} {_PHRASE}"),
    ("whether", rf"(?:is|are) there (?:any |a )?(?:mentions?|references?) (?:of|to) {_PHRASE}"),
    ("whether", rf"{_BE} {_PHRASE}(?: ever)? {_MENTIONED}"),
    ("times", rf"how (?:many times|often) (?:does|do) {_INPUT} (?:mention|use|say) {_PHRASE}"),
    ("times", rf"how (?:many times|often) {_BE} {_PHRASE} {_MENTIONED}"),
    ("pages", rf"{_WHICH['pages']} {_MENTIONS} {_PHRASE}"),
    ("pages", rf"(?:{_WHICH['pages']}|where) (?:does|do) {_INPUT} {_MENTIONS} {_PHRASE}"),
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
        "table figure chart graph diagram photo picture word line section chapter paragraph exact "
        "current total final new usual normal standard agreed actual overall much deadline rule "
        "document letter contract lease agreement manual statement policy invoice receipt form"
    )
)
VALUE_QUESTION = re.compile(r"(?i)(?:what|who|how much|how long|when)(?:'s| is| are| was| were) ")
ASKED_NAME = re.compile(
    r"(?i)(?:(?:what|who|how much|how long|when)(?:['’]s| is| are| was| were)|how much)"
    r" (?:(?:the|an?|my|our|your|their) )?([\w -]+)"
)
# The start of a noun phrase, through the word before its noun. One that ends in "s" may be a verb.
MODIFIER = re.compile(r"(?i)(?:^\W*|\b(?:the|an?|your|our|this|its) (?:\w+ )?)([^\W\d]+)(?<!s) $")
# What follows a noun to say which one is meant: the budget "for the roof".
COMPLEMENT = re.compile(
    r"(?i) (?:for(?: (?:the|an?|our|your))?|of (?:the|an?|our|your)) (?:new )?([^\W\d]+)"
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
                return cls(kind, phrase, is_name, is_literal or (is_name and kind != "whether"))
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
    missing: Collection[str],
    *,
    complete: bool,
) -> DerivedAnswer | None:
    """Answer a mention query from the text that some pages visibly show.

    Args:
        query: The question.
        pages: The pages whose plain text has the phrase.
        texts: The plain text of all the input.
        missing: The question's words that the input has in no form, nor any word like them.
        complete: Whether all the input was readable, and `pages` lacks none that has the phrase.
    """
    found = [page for page in pages if query.count_in(page.text)]
    if not found:
        return _answer_unmentioned(query, texts, missing) if complete and not pages else None
    if not query.literal and (query.kind == "whether" or len(found) > 1):
        return None  # "does it include parking?" is not settled by the word "parking"
    terms, sources = search_terms(query.phrase), []
    for page in found:
        ranked = rank_sentences(page_sentences(page), terms)
        sources += [s.source for s in [s for s in ranked if query.count_in(s.text)] or ranked][:1]
    if query.kind == "whether":
        return DerivedAnswer("Yes", "measured", tuple(sources), f"'{query.phrase}' is printed")
    if query.kind == "times":
        text = str(sum(query.count_in(page.text, inflected=not query.exact) for page in found))
    else:
        text = name_places(query, sources, texts)
    where = f"'{query.phrase}' was found on {len(found)} of the {_searched(texts)}"
    return DerivedAnswer(text, "measured" if complete else "unchecked", tuple(sources), where)


def name_places(query: MentionQuery, sources: Sequence[Source], images: Iterable[Image]) -> str:
    """Word the answer to "which page" or "which file". Among files, a page comes with its file."""
    if query.kind == "files":
        return ", ".join(dict.fromkeys(PurePath(source.file).name for source in sources))
    if len({image.file for image in images}) > 1:
        return "; ".join(short_place(source) for source in sources)
    return ", ".join(str(source.page or 1) for source in sources)


def short_place(source: Source) -> str:
    """Return a source's file name, without its folder, and its page."""
    return replace(source, file=PurePath(source.file).name).place


def _answer_unmentioned(
    query: MentionQuery, texts: Mapping[Image, PageText], missing: Collection[str]
) -> DerivedAnswer | None:
    """Answer for a phrase that is on no page, unless its words, or similar ones, are there."""
    sample = _sample(texts)
    if not (is_english(sample) or (query.exact and _same_script(query.phrase, sample))):
        return None
    absent = [word in missing for word in split_words(query.phrase) if search_terms(word)]
    if not (query.literal and any(absent) and (query.exact or all(absent))):
        return None
    explanation = f"'{query.phrase}' is on none of the {_searched(texts)}"
    if query.kind == "whether" and not query.exact:
        return DerivedAnswer("No", "unchecked", (), f"{explanation}, but may be worded otherwise")
    if query.kind in ("whether", "times"):
        return DerivedAnswer("No" if query.kind == "whether" else "0", "measured", (), explanation)
    return DerivedAnswer("", "not_found", (), explanation)


def absent_words(question: str, missing: Collection[str], relevance: float) -> list[str]:
    """Return the missing words that show a question to be about something that a text lacks.

    Args:
        question: The question.
        missing: The question's words that the text has in no form, nor any word like them.
        relevance: The reranker's logit for the best sentence.
    """
    words = [word for word in missing if stem(word) not in UNLABELLED and word.isalpha()]
    names = {name.lower() for name in PROPER_NAME.findall(question)}
    is_title_case = len(names) > len(question.split()) / 2
    max_relevance = MAX_SUBJECT_RELEVANCE if VALUE_QUESTION.match(question) else MAX_RELEVANCE
    share = len(words) / max(1, len(set(query_terms(question)) - UNLABELLED))
    if names.intersection(words) and not is_title_case:
        return [word for word in words if word in names]
    if not is_english(question) or share < MIN_MISSING_SHARE or relevance > max_relevance:
        return []
    return words


def answer_absent(words: Sequence[str], texts: Mapping[Image, PageText]) -> DerivedAnswer | None:
    """Return `not_found` for `absent_words` of English pages, or unchecked if one is unreadable."""
    if not (words and is_english(_sample(texts))):
        return None
    listed = " or ".join(f"'{word}'" for word in words)
    explanation = f"Nothing about {listed} is on the {_searched(texts)}"
    if unread := sum(not text.complete for text in texts.values()):
        doubt = f"{explanation}, but {unread} of them have pictures or unreadable text"
        return DerivedAnswer("Not found in the text", "unchecked", (), doubt)
    return DerivedAnswer("", "not_found", (), explanation)


def find_other_name(question: str, sentence: str) -> str:
    """Return a sentence's name for another thing of the asked kind, or "".

    For "What is the pet fee?" or "the fee for pets", that is the "late fee" or the "fee for keys"
    of a sentence that says nothing of pets.
    """
    name = asked[1] if (asked := ASKED_NAME.match(question.strip())) else ""
    words = list(takewhile(search_terms, split_words(name)))
    if len(words) == 1 and (complement := COMPLEMENT.match(name, len(words[0]))):
        words[:0] = split_words(complement[1])
    if len(words) < 2 or not set(search_terms(words[-2])) - UNLABELLED:
        return ""
    terms = search_terms(sentence)
    if stem(words[-2]) in terms or similar_terms(words[-2], terms):
        return ""
    known = UNLABELLED.union(query_terms(question))
    for noun in re.finditer(r"\w+", sentence):
        if search_terms(noun[0]) == (stem(words[-1]),):
            other = MODIFIER.search(sentence[: noun.start()])
            if other and set(search_terms(other[1])) - known:
                return f"{other[1]} {noun[0]}".lower()
            other = COMPLEMENT.match(sentence, noun.end())
            if other and set(search_terms(other[1])) - known:
                return f"{noun[0]}{other[0]}".lower()
    return ""


def answer_other_name(question: str, ranked: Sequence[QuotableSentence]) -> DerivedAnswer | None:
    """Decline a question if the best sentence is about another thing, and none has all its terms.

    The answer is unchecked, since the two names may be synonyms.
    """
    terms = set(query_terms(question)) - UNLABELLED
    if any(terms <= set(search_terms(f"{each.heading} {each.text}")) for each in ranked):
        return None
    if not (name := find_other_name(question, ranked[0].text)):
        return None
    explanation = f"The closest text is about the {name}, which is not what was asked"
    return DerivedAnswer("Not found in the text", "unchecked", (ranked[0].source,), explanation)


def _sample(texts: Mapping[Image, PageText]) -> str:
    """Return enough of the text, from all over it, to tell its language."""
    return "\n".join(page.text[: max(200, 20_000 // len(texts))] for page in texts.values())


def _same_script(phrase: str, text: str) -> bool:
    """Whether most of a text is in a phrase's script. If not, a name would be spelt otherwise."""

    def scripts_of(text: str) -> Counter[str]:
        return Counter(unicodedata.name(c, "").partition(" ")[0] for c in text if c.isalpha())

    own, scripts = scripts_of(phrase), scripts_of(text[:20_000])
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
