import numpy as np
import pytest

from openvlharness.backends.embedding import MiniLmEmbedder, MiniLmReranker
from openvlharness.hub.models import fetch_model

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


async def test_the_numpy_encoder_agrees_with_transformers(weights, context):
    import torch
    from transformers import AutoModel, AutoModelForSequenceClassification, AutoTokenizer

    query = "How much is the deposit?"
    texts = ["The security deposit is 2,450 euros.", "Pets are not allowed. " * 20, "Größe 北京"]

    folder = await fetch_model("sentence-transformers/all-MiniLM-L6-v2", context)
    batch = AutoTokenizer.from_pretrained(folder)(texts, padding=True, return_tensors="pt")
    with torch.inference_mode():
        tokens = AutoModel.from_pretrained(folder)(**batch).last_hidden_state
        pooled = torch.nn.functional.normalize((tokens * batch.attention_mask[..., None]).sum(1))
    rows = await MiniLmEmbedder(weights).embed(texts, context)
    assert rows == pytest.approx(pooled.numpy(), abs=1e-4)

    folder = await fetch_model("cross-encoder/ms-marco-MiniLM-L6-v2", context)
    tokenizer = AutoTokenizer.from_pretrained(folder)
    batch = tokenizer([query] * 3, texts, padding=True, return_tensors="pt")
    with torch.inference_mode():
        logits = AutoModelForSequenceClassification.from_pretrained(folder)(**batch).logits
    scores = await MiniLmReranker(weights).score(query, texts, context)
    assert scores == pytest.approx(logits[:, 0].numpy(), abs=1e-2)
    assert scores[0] > 5 > -5 > scores[1]
    assert (await MiniLmReranker(weights).score(query, [], context)).shape == (0,)
