"""A BERT encoder in NumPy, for the small text models.

Importing torch and transformers takes longer than all the work that these models do for a question.
"""

from __future__ import annotations

from collections.abc import Sequence
from itertools import pairwise
from pathlib import Path

import numpy as np
import orjson
from numpy.typing import NDArray

from openvlharness.base.text import replace_surrogates

Matrix = NDArray[np.float32]

TEXT_BATCH_SIZE = 16


class BertEncoder:
    """The tokenizer and network of a BERT checkpoint in the transformers format."""

    def __init__(self, folder: Path, device: str = "cpu") -> None:
        from safetensors.numpy import load_file
        from tokenizers import Tokenizer

        config = orjson.loads((folder / "config.json").read_bytes())
        if (config["model_type"], config["hidden_act"]) != ("bert", "gelu"):
            raise ValueError("it is not a BERT model")
        self.width: int = config["hidden_size"]
        self._layers: int = config["num_hidden_layers"]
        self._heads: int = config["num_attention_heads"]
        self._epsilon: float = config["layer_norm_eps"]
        self._weights: dict[str, Matrix] = {
            name.removeprefix("bert."): np.asarray(array, np.float32)
            for name, array in load_file(folder / "model.safetensors").items()
        }
        self._tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
        self._tokenizer.no_padding()

    def embed(self, texts: Sequence[str], max_tokens: int) -> Matrix:
        """Return the L2-normalised mean of each text's token vectors."""
        states = self._encode([replace_surrogates(text) for text in texts], max_tokens)
        rows = np.array([tokens.mean(axis=0) for tokens in states], np.float32)
        rows = rows.reshape(len(texts), self.width)
        rows /= np.linalg.norm(rows, axis=1, keepdims=True)
        return rows

    def related_words(self, word: str, min_cosine: float) -> list[str]:
        """Return the words whose input vectors are close to a word's, closest first."""
        if (index := self._tokenizer.token_to_id(word)) is None:
            return []
        vectors = self._weights["embeddings.word_embeddings.weight"]
        norms = np.sqrt(np.einsum("ij,ij->i", vectors, vectors))
        cosines = vectors @ vectors[index] / np.maximum(norms * norms[index], 1e-9)
        close = sorted(np.flatnonzero(cosines >= min_cosine).tolist(), key=lambda i: -cosines[i])
        tokens = map(self._tokenizer.id_to_token, close)
        return [token for token in tokens if token and token.isalpha()]

    def score(self, query: str, texts: Sequence[str], max_tokens: int) -> Matrix:
        """Return a cross-encoder's logit for the query paired with each text."""
        pairs = [(replace_surrogates(query), replace_surrogates(text)) for text in texts]
        first = np.array([tokens[0] for tokens in self._encode(pairs, max_tokens)], np.float32)
        pooled = np.tanh(self._linear("pooler.dense", first.reshape(len(texts), self.width)))
        return self._linear("classifier", pooled)[:, 0]

    def _encode(self, texts: Sequence[str | tuple[str, str]], max_tokens: int) -> list[Matrix]:
        """Return each text's token vectors. A batch's texts lie end to end, with no padding."""
        self._tokenizer.enable_truncation(max_tokens)
        results: list[Matrix] = []
        for start in range(0, len(texts), TEXT_BATCH_SIZE):
            batch = self._tokenizer.encode_batch(texts[start : start + TEXT_BATCH_SIZE])
            bounds = np.cumsum([0, *(len(text.ids) for text in batch)])
            spans = [slice(*span) for span in pairwise(bounds)]
            indices: dict[str, list[Sequence[int]]] = {
                "word": [text.ids for text in batch],
                "token_type": [text.type_ids for text in batch],
                "position": [range(len(text.ids)) for text in batch],
            }
            states: Matrix = np.zeros((bounds[-1], self.width), np.float32)
            for name, ids in indices.items():
                states += self._weights[f"embeddings.{name}_embeddings.weight"][np.concatenate(ids)]
            states = self._layer_norm("embeddings", states)
            for layer in range(self._layers):
                states = self._layer(f"encoder.layer.{layer}", states, spans)
            results += [states[span] for span in spans]
        return results

    def _layer(self, name: str, states: Matrix, spans: Sequence[slice]) -> Matrix:
        query, key, value = (
            self._linear(f"{name}.attention.self.{part}", states)
            .reshape(len(states), self._heads, -1)
            .transpose(1, 0, 2)
            for part in ("query", "key", "value")
        )
        query *= query.shape[2] ** -0.5
        attended = np.empty_like(states)
        for span in spans:
            scores = query[:, span] @ key[:, span].transpose(0, 2, 1)
            scores = np.exp(scores - scores.max(axis=2, keepdims=True))
            mixed = scores @ value[:, span] / scores.sum(axis=2, keepdims=True)
            attended[span] = mixed.transpose(1, 0, 2).reshape(-1, self.width)
        states = states + self._linear(f"{name}.attention.output.dense", attended)
        states = self._layer_norm(f"{name}.attention.output", states)
        hidden = _gelu(self._linear(f"{name}.intermediate.dense", states))
        states += self._linear(f"{name}.output.dense", hidden)
        return self._layer_norm(f"{name}.output", states)

    def _linear(self, name: str, rows: Matrix) -> Matrix:
        result: Matrix = rows @ self._weights[f"{name}.weight"].T
        result += self._weights[f"{name}.bias"]
        return result

    def _layer_norm(self, name: str, rows: Matrix) -> Matrix:
        rows = np.asarray(rows - rows.mean(axis=1, keepdims=True), np.float32)
        rows /= np.sqrt(np.square(rows).mean(axis=1, keepdims=True) + self._epsilon)
        rows *= self._weights[f"{name}.LayerNorm.weight"]
        rows += self._weights[f"{name}.LayerNorm.bias"]
        return rows


def _gelu(x: Matrix) -> Matrix:
    """GELU to within 3e-5, with `tanh` of a polynomial in place of `erf`, which NumPy lacks."""
    squared = np.minimum(x * x, 49)
    inner = x * (0.7975079 + squared * (0.03700565 - 0.0003515168 * squared))
    result: Matrix = x * (0.5 + 0.5 * np.tanh(inner))
    return result
