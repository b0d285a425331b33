import itertools
import json
import os
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest

from openvlharness.builders.models import ConfiguredModels
from openvlharness.cli.main import run
from openvlharness.config.load import load_config
from openvlharness.optimizers.job import run_job
from openvlharness.optimizers.search import Search
from openvlharness.optimizers.spec import JobSpec, ReflectionModelOptions
from tests.support.optimizer_models import (
    REFLECTION_MODEL,
    InProcessModel,
    ScriptedModels,
    seeded_fraction,
    solver_config,
    write_rows,
)


@dataclass
class JobResult:
    """A finished job's folder and models. `result[name]` reads the job's `name.json`."""

    path: Path
    scripted_models: ScriptedModels

    def __getitem__(self, name):
        return json.loads((self.path / f"{name}.json").read_text())

    def lines(self, name):
        path = self.path / "optimization" / f"{name}.jsonl"
        return [json.loads(line) for line in path.read_text().splitlines()] if path.exists() else []

    def steps(self, kind):
        return [s for s in self["optimization/optimizer_result"]["steps"] if s["kind"] == kind]

    @property
    def charged(self):
        return self["optimization"]["budget"]["charged"]

    @property
    def stop_reason(self):
        return self["optimization"]["stop_reason"]

    @property
    def incumbent(self):
        return self["optimization"]["incumbent_bundle"]["roles"]

    @property
    def kept_the_seed(self):
        return self.incumbent == self["job"]["seed_bundle"]["roles"]

    def check_budget(self):
        budget = self["optimization"]["budget"]
        charged, failures = budget["charged"], budget["infrastructure_failures"]
        assert budget["reserved"] == 0
        assert charged == budget["successful"] + budget["semantic_failures"] <= budget["maximum"]
        assert budget["attempted"] == charged + failures
        assert budget["retries"] == failures
        assert budget["remaining"] == budget["maximum"] - charged


@pytest.fixture
def run_scripted_job(tmp_path, runtime, monkeypatch):
    """Run an optimizer job on scripted models, and check its budget accounting."""
    numbers = itertools.count()

    def start(
        method,
        topology="single",
        *,
        scripted_models=None,
        rows=(12, 8, 8),
        out=None,
        faults=0,
        concurrency=4,
        roles=None,
        config=None,
        **options,
    ):
        scripted_models = scripted_models or ScriptedModels()
        monkeypatch.setattr(
            ConfiguredModels, "_build", InProcessModel.connector(scripted_models, faults)
        )
        data = rows if isinstance(rows, Path) else write_rows(tmp_path / "items.jsonl", *rows)
        config = solver_config(topology, roles=roles) | (config or {})
        config = load_config(config | {"evaluation": {"num_proc": concurrency}})
        done = JobResult(tmp_path / (out or f"job{next(numbers)}"), scripted_models)
        options = {"budget": 100, "reflection": ReflectionModelOptions(REFLECTION_MODEL)} | options
        run_job(
            JobSpec(method=method, dataset=data, out=done.path, config=config, **options), runtime
        )
        done.check_budget()
        return done

    return start


@pytest.fixture
def ovl(capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in [name for name in os.environ if name.startswith(("REFLECTION_", "TASK_"))]:
        monkeypatch.delenv(name)
    return lambda *words: (run([str(word) for word in words]), *capsys.readouterr())


@pytest.fixture
def word_vectors(monkeypatch):
    """Embeddings that need no weights: the sum of a random vector for each word."""

    def vector(word):
        return np.random.default_rng(int(seeded_fraction(word) * 2**32)).normal(size=32)

    def embed(_, texts):
        summed = np.array([sum(map(vector, text.split())) for text in texts], dtype=np.float32)
        return summed / np.linalg.norm(summed, axis=1, keepdims=True)

    monkeypatch.setattr(Search, "embed", embed)
