"""A job as it is asked for."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from openvlharness.config.schema import Config
from openvlharness.evaluation.sources import Source
from openvlharness.optimizers.splits import Sizes
from openvlharness.optimizers.status import Phase

PUBLISHED_BUDGET = 600
SEEDS = (0, 1, 2)  # of a published cell


@dataclass(frozen=True)
class Reflection:
    """What is left out is the task model's. `window` is in tokens."""

    model: str | None = None
    base_url: str | None = None
    key: str | None = field(default=None, repr=False)
    window: int | None = None


@dataclass(frozen=True)
class Order:
    """`config` is the solver's. Of its `evaluation` section, scoring and `num_proc` count here.

    `settings` are the method's. With `accept_unusable`, validation rows that keep failing no longer
    hold up the job, and the seed is deployed.
    """

    method: str
    dataset: Source
    out: Path
    config: Config
    seed: int = 0
    budget: int = PUBLISHED_BUDGET
    settings: Mapping[str, object] = field(default_factory=dict)
    reflection: Reflection = field(default_factory=Reflection)
    framework: str | None = None
    split_seed: int = 0
    split_sizes: Sizes | None = None
    phase: Phase | Literal["all"] = "all"
    evaluation_cache: Path | None = None
    accept_unusable: bool = False
