"""Measures whether each prompt optimizer finds a known best prompt, and its rollouts and CPU time.

    python perf/optimizer_worlds.py [--methods gepa ...] [--topologies single ...] [--budget 600]
                                    [--seed 0] [--nothing-planted]

Every method runs on every topology with default settings and the published split sizes. The models
are scripted (tests/support/optimizer_models.py) and run in this process; maspob's embedder and
network are real. One specific instruction raises the task model's accuracy from 25% to 100%. With
--nothing-planted, no instruction helps.

Exits with 1 unless every job stays within budget and selects a prompt with that instruction or,
with --nothing-planted, keeps the seed prompt.
"""

import argparse
import itertools
import sys
import tempfile
import time
from pathlib import Path
from unittest.mock import patch

from openvlharness import Runtime
from openvlharness.builders.models import ConfiguredModels
from openvlharness.config.load import load_config
from openvlharness.optimizers.job import run_job
from openvlharness.optimizers.methods import METHODS
from openvlharness.optimizers.report import job_report
from openvlharness.optimizers.spec import JobSpec, ReflectionModelOptions

sys.path.insert(0, str(Path(__file__).parent.parent))
from tests.support.optimizer_models import (
    REFLECTION_MODEL,
    ROLES,
    InProcessModel,
    ScriptedModels,
    solver_config,
    write_rows,
)


def measure(args, runtime, folder):
    rows, passed = write_rows(folder / "items.jsonl", 150, 50, 32), True
    print("method      topology       rollouts  gain  CPU s  stopped on")
    for method, topology in itertools.product(args.methods, args.topologies):
        if (method, topology) == ("hivemind", "single"):
            continue
        out, config = folder / f"{method}-{topology}", load_config(solver_config(topology))
        spec = JobSpec(
            method=method,
            dataset=rows,
            out=out,
            config=config,
            seed=args.seed,
            budget=args.budget,
            reflection=ReflectionModelOptions(REFLECTION_MODEL),
        )
        scripted_models, started = (
            ScriptedModels(improvable=not args.nothing_planted),
            time.process_time(),
        )
        with patch.object(ConfiguredModels, "_build", InProcessModel.connector(scripted_models)):
            run_job(spec, runtime)
        report, took = job_report(out), time.process_time() - started
        spent, gain = report["budget"]["charged"], report["test"]["delta_pp"]
        stop = report["search"]["stop_reason"]
        print(f"{method:11} {topology:14} {spent:8} {gain:5.0f} {took:6.1f}  {stop}", flush=True)
        is_deployed = report["selection"]["selected_candidate"]
        passed &= (is_deployed, gain) == ((True, 75) if scripted_models.improvable else (False, 0))
        passed &= spent <= args.budget
    return passed


def main():
    searching = [name for name in METHODS if name != "identity"]
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--methods", nargs="+", choices=searching, default=searching)
    parser.add_argument("--topologies", nargs="+", choices=ROLES, default=list(ROLES))
    parser.add_argument("--budget", type=int, default=600)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--nothing-planted", action="store_true")
    args = parser.parse_args()
    with Runtime() as runtime, tempfile.TemporaryDirectory() as folder:
        return 0 if measure(args, runtime, Path(folder)) else 1


if __name__ == "__main__":
    sys.exit(main())
