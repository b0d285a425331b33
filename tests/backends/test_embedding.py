import numpy as np
import pytest

from openvlharness.backends.embedding import MiniLmEmbedder

pytestmark = pytest.mark.weights


async def test_similar_texts_have_similar_embeddings(weights, context):
    texts = ["How many mugs are on the table?", "Interest rates rose.", "Count the cups."]
    rows = await MiniLmEmbedder(weights).embed(texts, context)
    assert (rows.shape, rows.dtype) == ((3, 384), np.float32)
    assert np.linalg.norm(rows, axis=1) == pytest.approx(1, abs=1e-5)
    assert rows[0] @ rows[2] > 0.5 > 0.2 > rows[0] @ rows[1]


async def test_an_embedding_does_not_depend_on_its_batch(weights, context):
    embedder = MiniLmEmbedder(weights)
    texts = ["word " * 2000, "", "\ud800", *(f"{n} cups" for n in range(40)), "a cat"]
    rows = await embedder.embed(texts, context)
    assert np.isfinite(rows).all()
    for row in (3, 40, -1):
        assert rows[row] == pytest.approx(
            (await embedder.embed([texts[row]], context))[0], abs=1e-5
        )
    assert (await embedder.embed([], context)).shape == (0, 384)
