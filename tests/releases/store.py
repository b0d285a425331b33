"""Stores what this release writes, for later ones to open: `python -m tests.releases.store`.

A folder that was released is never changed. It is made under /tmp, since a run records where its
data was.
"""

import contextlib
import shutil
from pathlib import Path

import yaml

from openvlharness import __version__, build_agent, evaluate
from openvlharness.cli.main import run
from tests.support import optimizer_models
from tests.support.evaluations import row_number_in, write_doubling_dataset
from tests.support.http import serve_http
from tests.support.images import SquareFinder, draw_squares
from tests.support.providers import Provider, ScriptedReply, zoom_reply

FIND = ("Visual_Grounding_Tool", {"query": "red square"})


def doubling_model(body):
    """It looks first, and gets row 2 wrong."""
    if not any(message["role"] == "tool" for message in body["messages"]):
        return ScriptedReply(calls=[FIND, *zoom_reply(0, 0, 500, 500).calls])
    return f"<answer>{2 * (n := row_number_in(body)) + (n == 2)}</answer>"


def write_all():
    draw_squares((64, 48), red=[(10, 10, 30, 20)]).save("scene.png")
    with serve_http(Provider([doubling_model])) as url:
        tools = {"tools": ["grounding", "zoom"], "backends": {"grounding": SquareFinder()}}
        with build_agent(model="scripted", base_url=url, **tools) as agent:
            evaluate(
                write_doubling_dataset(Path("doubles.jsonl"), 4, image="scene.png"),
                agent,
                run_dir="run",
            )
        with build_agent(model="scripted", base_url=url, topology="independent", **tools) as team:
            answer = team.ask("scene.png", "What is twice 3?")
            Path("trajectory.json").write_bytes(answer.trajectory.to_json())
    with serve_http(Provider([optimizer_models.ScriptedModels().over_http])) as url:
        optimizer_models.write_rows(Path("items.jsonl"), 4, 4, 4)
        Path("solver.yaml").write_text(
            yaml.safe_dump(optimizer_models.solver_config("single", url))
        )
        job = "--method gepa --dataset items.jsonl --budget 16 --config solver.yaml --out job"
        assert (
            run(
                [
                    "optimize",
                    "run",
                    *job.split(),
                    "--reflection-model",
                    optimizer_models.REFLECTION_MODEL,
                ]
            )
            == 0
        )


if __name__ == "__main__":
    (work := Path("/tmp/openvlharness")).mkdir()
    with contextlib.chdir(work):
        write_all()
    views = shutil.ignore_patterns("*.html", "*.xlsx", "full_trajectories", ".lock")
    shutil.copytree(work, Path(__file__).with_name(__version__), ignore=views)
    shutil.rmtree(work)
