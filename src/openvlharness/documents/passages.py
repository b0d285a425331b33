"""Keyword search of text in any script: search terms, overlapping passages and BM25."""

from __future__ import annotations

import math
import re
import unicodedata
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from itertools import permutations

Terms = tuple[str, ...]

PASSAGE_WORDS = 100
PASSAGE_STRIDE = 50
BM25_K1, BM25_B = 1.2, 0.75
FOREIGN_STEM_LETTERS = 5  # truncation is a fair stemmer for any language that inflects by suffix
MIN_ENGLISH_SHARE = 0.08
MIN_MISSPELT_LETTERS = 5
MIN_SPELLING_SIMILARITY = 82
MAX_SIMILAR_TERMS = 4

# Thai, Lao, Burmese, Khmer, Japanese, Chinese and Korean, whose words spaces do not separate.
UNSPACED = "\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u3040-\u30ff\u3400-\u9fff\uac00-\ud7af"
INDIC = "\u0900-\u0963\u0970-\u0dff"  # `\w` lacks their vowel signs
WORD = re.compile(rf"[{UNSPACED}]+|\d+(?:[.,]\d+)*|(?:[^\W\d_{UNSPACED}]+|[{INDIC}])+")
UNSPACED_LETTER = re.compile(f"[{UNSPACED}]")
PASSAGE_WORD = re.compile(rf"[{UNSPACED}]{{1,2}}|[^\s{UNSPACED}]{{1,60}}")
# Accents, Hebrew and Arabic vowel marks, hyphens that only break a line, and possessives.
IGNORED = re.compile(
    "[\u0300-\u036f\u0591-\u05c7\u064b-\u065f]|[\u00ad\ufffe\x02]\\s*"
    r"|(?<=[a-z])-\r?\n(?=[a-z])|['’]s\b"
)

STOP_WORDS = frozenset(
    """a about according also am an and any are as at be been being by can could did do does for
    from give had has have he her here his how i if in into is it its many me much must my of on or
    our please shall she should so tell that the their them there these they this those to was we
    were what when where whether which who whom whose why will with would you your""".split()
)
# Words that a question uses for the input itself.
DOCUMENT_WORDS = "documents?|docs?|pdfs?|files?|papers?|reports?|texts?|pages?|images?|scans?"
ENGLISH_MARKERS = frozenset(
    "the of and to is are for with this that what which who how when does by be your you".split()
)
DOCUMENT_REFERENCE = re.compile(
    rf"\b(?:the|this|these|my|that) (?:whole |entire |given |attached )?(?:{DOCUMENT_WORDS})\b"
    r"(?= *(?:[?.,]|$)| (?:says?|mentions?|about|does|do|is|are|have|has|was|and|what)\b)"
    r"|\b(?:in|under|according to) (?:the|this|my) (?:contract|lease|agreement|letter|manual"
    r"|policy)(?= *(?:[?.,]|$))",
    re.IGNORECASE,
)
# Stems that stand for each other in any sentence. Looser likenesses come from word vectors.
SYNONYMS = {
    root: group.split()[0]
    for group in (
        "start begin began commenc, end expir expiri, allow permit, fee charg, leas tenanc, "
        "tenant lesse renter, landlord lessor, warranti guarante, salari wage, vacat holiday, "
        "phone telephon tel, buy bought purchas, pay paid payment payabl, year annual annum, "
        "day daili, maximum max, minimum min, cancel termin, weigh weight, "
        "probat probationari, send sent, hold held, build built, write wrote written"
    ).split(", ")
    for root in group.split()
}
# Regional names of one thing. Word vectors miss these, since one of each has a commoner sense.
REGIONAL_WORDS = {
    word: other
    for pair in (
        "excess deductible, bond deposit, flat apartment, lift elevator, turnover revenue, "
        "redundancy severance, gas petrol, boot trunk, bonnet hood, tap faucet, check cheque"
    ).split(", ")
    for word, other in permutations(pair.split())
}


@dataclass(frozen=True)
class Passage:
    """About a hundred consecutive words of one page."""

    text: str
    terms: Terms


def split_words(text: str) -> list[str]:
    """Split text into lower-case words without accents. Unspaced scripts give letter pairs."""
    folded = IGNORED.sub("", unicodedata.normalize("NFKD", text).casefold())
    words: list[str] = WORD.findall(unicodedata.normalize("NFC", folded))
    if not UNSPACED_LETTER.search(text):
        return words
    return [piece for word in words for piece in _letter_pairs(word)]


def _letter_pairs(word: str) -> list[str]:
    if len(word) < 3 or not UNSPACED_LETTER.match(word):
        return [word]
    return [word[index : index + 2] for index in range(len(word) - 1)]


@lru_cache(maxsize=100_000)
def stem(word: str) -> str:
    """Reduce a word from `split_words` to the form that its inflections share."""
    if word[0].isdigit():
        return word.replace(",", "")
    if not word.isascii():
        return word[:FOREIGN_STEM_LETTERS]
    from snowballstemmer.english_stemmer import EnglishStemmer

    root = str(EnglishStemmer().stemWord(word))  # a stemmer is not thread-safe
    return SYNONYMS.get(root, root)


def search_terms(text: str) -> Terms:
    """Return the stems of a text's words, in order and without stop words."""
    return tuple(stem(word) for word in split_words(text) if word not in STOP_WORDS)


def query_terms(query: str) -> Terms:
    """Return a query's distinct terms, without its references to "this document"."""
    return tuple(dict.fromkeys(search_terms(DOCUMENT_REFERENCE.sub("", query))))


def similar_terms(word: str, vocabulary: Collection[str], related: Iterable[str] = ()) -> Terms:
    """Return the terms of a vocabulary that may stand for a word: misspelt, or `related` to it."""
    from rapidfuzz import fuzz, process

    regional = [REGIONAL_WORDS[word]] if word in REGIONAL_WORDS else []
    found = [term for term in map(stem, (*regional, *related)) if term in vocabulary]
    if len(word) >= MIN_MISSPELT_LETTERS and word.isalpha():
        matches = process.extract(
            stem(word), list(vocabulary), scorer=fuzz.ratio, score_cutoff=MIN_SPELLING_SIMILARITY
        )
        found += [term for term, *_ in matches]
    if len(word) > 4 or not word.isascii():  # OCR drops spaces, and German joins words
        found += sorted(term for term in vocabulary if stem(word) in term)
    return tuple(dict.fromkeys(found))[:MAX_SIMILAR_TERMS]


def with_regional_words(question: str, stand_ins: Mapping[str, Terms]) -> str:
    """Reword a question with a text's own regional words, given its words' `similar_terms`."""
    for word, terms in stand_ins.items():
        if (other := REGIONAL_WORDS.get(word)) and stem(other) in terms:
            question = re.sub(rf"(?i)\b{word}\b", other, question)
    return question


def is_english(text: str) -> bool:
    """Whether a text is English prose, judging by its function words."""
    words = [word for word in split_words(text) if not word[0].isdigit()]
    return sum(word in ENGLISH_MARKERS for word in words) > MIN_ENGLISH_SHARE * len(words)


def split_passages(text: str) -> list[Passage]:
    """Split a page's text into passages that overlap by half."""
    spans = [word.span() for word in PASSAGE_WORD.finditer(text)]
    passages = []
    for first in range(0, max(len(spans) - PASSAGE_STRIDE, bool(spans)), PASSAGE_STRIDE):
        window = spans[first : first + PASSAGE_WORDS]
        words = text[window[0][0] : window[-1][1]]
        passages.append(Passage(words, search_terms(words)))
    return passages


def bm25_scores(query: Iterable[str], texts: Sequence[Terms]) -> list[float]:
    """Score each text's terms against a query's, by Okapi BM25. No match scores 0."""
    wanted = frozenset(query)
    matches = [sorted(wanted.intersection(terms)) for terms in texts]
    mean_length = sum(map(len, texts)) / max(len(texts), 1)
    weights = {}
    for term in wanted:
        frequency = sum(term in matched for matched in matches)
        weights[term] = math.log(1 + (len(texts) - frequency + 0.5) / (frequency + 0.5))

    def score(term: str, terms: Terms) -> float:
        count, norm = terms.count(term), 1 - BM25_B + BM25_B * len(terms) / mean_length
        return weights[term] * count * (BM25_K1 + 1) / (count + BM25_K1 * norm)

    return [
        sum(score(term, terms) for term in matched)
        for terms, matched in zip(texts, matches, strict=True)
    ]
