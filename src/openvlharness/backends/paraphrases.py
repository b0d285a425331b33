"""Search by meaning for the sentences that say a question's subject in other words."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from openvlharness.backends.embedding import MiniLmEmbedder
from openvlharness.context import Context
from openvlharness.documents.passages import (
    STOP_WORDS,
    query_terms,
    search_terms,
    split_words,
    stem,
)
from openvlharness.documents.sentences import QuotableSentence
from openvlharness.documents.text_query import MentionQuery, find_other_name

MAX_SENTENCES = 400  # a few seconds of work
MAX_SENTENCE_TOKENS = 64
MIN_SENTENCE_WORDS = 3  # a bare heading is a little like everything
MAX_CANDIDATES = 6
MAX_PHRASE_WORDS = 3
MIN_SIMILARITY = 0.37
MAX_SIMILARITY_GAP = 0.04
MIN_SYNONYM_COSINE = 0.6


async def find_paraphrases(
    question: str,
    sentences: Sequence[QuotableSentence],
    embedder: MiniLmEmbedder,
    context: Context,
) -> list[QuotableSentence]:
    """Return the sentences that are closest in meaning to a question, best first, if any is close.

    Similarity is the mean of two cosines: of the question's subject with the sentence, and of the
    subject, or its words that the text lacks, with the sentence's closest phrase.
    """
    mention = MentionQuery.parse(question)
    asked = mention.phrase if mention else question
    terms = query_terms(asked)
    words = [word for word in split_words(asked) if stem(word) in terms]
    statements = [s for s in sentences if len(s.text.split()) >= MIN_SENTENCE_WORDS]
    distinct = {s.text: s for s in reversed(statements) if s.text != s.heading}
    texts = list(reversed(distinct))[:MAX_SENTENCES]
    vocabulary = {term for text in texts for term in search_terms(text)}
    missing = [word for word in words if stem(word) not in vocabulary] or words
    if not (texts and missing):
        return []
    # The first word of a name says most about it: "holiday" in "holiday entitlement".
    queries = await embedder.embed([" ".join(words), " ".join(missing), missing[0]], context)
    cosines = await embedder.embed(texts, context, MAX_SENTENCE_TOKENS) @ queries[:2].T
    scores = {}
    for index in np.argsort(-cosines.sum(axis=1))[:MAX_CANDIDATES]:
        text = texts[index]
        phrases = [each for each in _phrases(text) if not set(search_terms(each)) <= set(terms)]
        similarities = await embedder.embed(phrases, context) @ queries.T
        closest, synonym = (
            float(each.max(initial=0)) for each in (similarities, similarities[:, 1])
        )
        # The "meal allowance" is like the "travel allowance", but is another thing.
        if synonym >= MIN_SYNONYM_COSINE or not find_other_name(question, text):
            scores[text] = (float(cosines[index, 0]) + closest) / 2
    floor = max(MIN_SIMILARITY, max(scores.values(), default=0) - MAX_SIMILARITY_GAP)
    return [distinct[t] for t in sorted(scores, key=lambda t: -scores[t]) if scores[t] >= floor]


def _phrases(text: str) -> list[str]:
    """Return a text's short runs of words that neither start nor end with a stop word."""
    words = split_words(text)[:MAX_SENTENCE_TOKENS]
    runs = (words[i : i + n + 1] for i in range(len(words)) for n in range(MAX_PHRASE_WORDS))
    return sorted({" ".join(run) for run in runs if STOP_WORDS.isdisjoint((run[0], run[-1]))})
