"""Finding the printed line that a question is about, and the printed words that a reply copies."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Sequence

from openvlharness.documents.field_question import FieldQuestion
from openvlharness.documents.labels import content_terms, letters, same_term, spelling_similarity
from openvlharness.media.detections import TextRegion

MIN_SNAP_SIMILARITY = 0.75
MAX_SNAP_WORDS = 24


def best_line(question: str, regions: Sequence[TextRegion]) -> TextRegion | None:
    """Return the line with the most of a question's rare words; of equals, the shortest."""
    terms = FieldQuestion.parse(question).terms
    shared = [
        {a for a in terms if any(same_term(a, b) for b in printed)}
        for printed in (content_terms(region.text) for region in regions)
    ]
    counts = Counter(word for words in shared for word in words)
    scores = {
        region: (sum(counts[word] ** -0.5 for word in sorted(words)), -len(region.text))
        for region, words in zip(regions, shared, strict=True)
        if words
    }
    return max(scores, key=scores.__getitem__, default=None)


def snap_to_print(reply: str, question: str, regions: Sequence[TextRegion]) -> TextRegion | None:
    """Return the run of printed words that a reply copies, perhaps with mistakes, or None.

    The words with which the reply repeats the question are ignored.
    """
    asked, said = set(content_terms(question)), reply.split()
    new = [index for index, word in enumerate(said) if set(content_terms(word)) - asked]
    if not new:
        return None
    wanted = [reply, " ".join(said[new[0] : new[-1] + 1])]
    words = [r.slice(*word.span()) for r in regions for word in re.finditer(r"\S+", r.text)]
    best, best_score, max_words = None, MIN_SNAP_SIMILARITY, min(len(said) + 2, MAX_SNAP_WORDS)
    for start in range(len(words)):
        for end in range(start + 1, min(len(words), start + max_words) + 1):
            text = " ".join(word.text for word in words[start:end])
            score = max(spelling_similarity(letters(text), letters(each)) for each in wanted)
            if score > best_score and set(content_terms(text)) - asked:
                best, best_score = words[start:end], score
    return TextRegion.from_words(best) if best else None
