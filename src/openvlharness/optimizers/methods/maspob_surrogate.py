"""MASPOB's surrogate model: a graph attention network that predicts a team's score from the
embeddings of its prompts.

It is a separate module so that torch is imported only when the network is fitted.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.nn import functional

ENCODER_HIDDEN_SIZE, NODE_SIZE, HEADS = 48, 32, 4
DROPOUT = 0.05
LEARNING_RATE, MIN_LEARNING_RATE, WEIGHT_DECAY = 5e-3, 1e-5, 1e-5
LR_DECAY, LR_PATIENCE = 0.7, 30

PromptEmbeddings = NDArray[np.float32]
"""An array of shape (combinations, roles, dimensions)."""


class GraphAttention(nn.Module):  # type: ignore[misc]
    """One GATv2 layer (Brody et al., arXiv:2105.14491), dense because a team has few roles."""

    def __init__(self, roles: int, edges: Sequence[tuple[int, int]]) -> None:
        super().__init__()
        self.own, self.other = (nn.Linear(NODE_SIZE, HEADS * NODE_SIZE) for _ in range(2))
        self.attend = nn.Parameter(nn.init.xavier_uniform_(torch.empty(HEADS, NODE_SIZE)))
        self.bias = nn.Parameter(torch.zeros(HEADS * NODE_SIZE))
        self.mask = torch.full((roles, roles, 1), -math.inf)
        for i, j in [*edges, *((i, i) for i in range(roles))]:
            self.mask[i, j] = self.mask[j, i] = 0

    def forward(self, nodes: Tensor) -> Tensor:
        own, other = (
            side(nodes).unflatten(-1, (HEADS, NODE_SIZE)) for side in (self.own, self.other)
        )
        paired = functional.leaky_relu(own[:, :, None] + other[:, None], 0.2)
        weights = (torch.einsum("bijhd,hd->bijh", paired, self.attend) + self.mask).softmax(dim=2)
        weights = functional.dropout(weights, DROPOUT, self.training)
        return torch.einsum("bijh,bjhd->bihd", weights, other).flatten(2) + self.bias


class SurrogateNetwork(nn.Module):  # type: ignore[misc]
    """Encodes each role's prompt, attends along the team's edges, and pools to one score."""

    def __init__(self, roles: int, dimensions: int, edges: Sequence[tuple[int, int]]) -> None:
        super().__init__()
        self.encode = _mlp(dimensions, ENCODER_HIDDEN_SIZE, NODE_SIZE)
        self.attention = GraphAttention(roles, edges)
        self.head = _mlp(HEADS * NODE_SIZE, NODE_SIZE, 1)

    def forward(self, embedded: Tensor) -> Tensor:
        nodes = self.attention(self.encode(embedded).relu()).relu()
        return self.head(nodes.mean(dim=1)).sigmoid().squeeze(-1)


def _mlp(inputs: int, hidden: int, outputs: int) -> nn.Module:
    first, second = nn.Linear(inputs, hidden), nn.Linear(hidden, outputs)
    return nn.Sequential(first, nn.ReLU(), nn.Dropout(DROPOUT), second)


def fit_surrogate(
    embedded: PromptEmbeddings,
    rewards: Sequence[float],
    edges: Sequence[tuple[int, int]],
    seed: int,
    *,
    epochs: int,
    patience: int,
) -> Callable[[PromptEmbeddings], NDArray[np.float64]]:
    """Train a new surrogate network with early stopping, and return its prediction function."""
    inputs, targets = torch.from_numpy(embedded), torch.tensor(rewards, dtype=torch.float32)
    with torch.random.fork_rng(devices=[]), torch.enable_grad():
        torch.default_generator.manual_seed(seed)
        network = SurrogateNetwork(embedded.shape[1], embedded.shape[2], edges)
        adam = torch.optim.Adam(
            network.parameters(), LEARNING_RATE, weight_decay=WEIGHT_DECAY, fused=True
        )
        schedule = torch.optim.lr_scheduler.ReduceLROnPlateau(
            adam, factor=LR_DECAY, patience=LR_PATIENCE, min_lr=MIN_LEARNING_RATE
        )
        best_loss, best_epoch, weights = math.inf, 0, network.state_dict()
        for epoch in range(epochs):
            loss = functional.mse_loss(network(inputs), targets)
            if (value := loss.item()) < best_loss:
                best_loss = value
                best_epoch = epoch
                weights = {k: v.clone() for k, v in network.state_dict().items()}
            elif epoch - best_epoch >= patience:
                break
            adam.zero_grad()
            loss.backward()
            adam.step()
            schedule.step(value)
    network.load_state_dict(weights)
    network.eval()

    def predict(combinations: PromptEmbeddings) -> NDArray[np.float64]:
        with torch.no_grad():
            return np.asarray(network(torch.from_numpy(combinations)), dtype=np.float64)

    return predict
