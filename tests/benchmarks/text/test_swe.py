"""The clone is real git. The container runtime is a stand-in, which runs the real script."""

import json
import sys

import pytest

from openvlharness.base.errors import ConfigError, InputError, ToolError, UnavailableError
from openvlharness.benchmarks.benchmark import Attempt, GradedRow
from openvlharness.benchmarks.text import swe
from openvlharness.cli.main import run
from tests.support import text_tasks
from tests.support.text_tasks import COMMIT, FIX, IDS, RIGHT_REPLIES

# Like Docker, it starts from the image's files, has none of the caller's variables, and takes
# only the options that it knows. It moves the paths of the script, since it cannot mount.
RUNTIME = """\
#!{python}
import json, os, shutil, subprocess, sys, tempfile
command, *words = sys.argv[1:]
with open({log!r}, "a") as log:
    print(json.dumps(sys.argv[1:]), file=log)
if command == "pull" and len(words) == 2:
    open(words[0], "w").close()
if command in ("run", "exec"):
    *options, image, shell, flag, script = words
    known = '''rm name volume workdir security-opt pids-limit memory network user env
        containall cleanenv writable-tmpfs pwd no-mount bind net'''.split()
    assert all(option[2:].partition("=")[0] in known for option in options)
    mount = next(o for o in options if o.startswith(("--volume=", "--bind=")))
    source, place, *_ = mount.partition("=")[2].split(":")
    with tempfile.TemporaryDirectory() as home:
        testbed = source if place == "/testbed" else shutil.copytree({image!r}, home + "/testbed")
        script = script.replace("/opt/miniconda3", home).replace("/patches", source)
        env = {{"PATH": os.path.dirname({python!r}) + ":" + os.environ["PATH"], "HOME": home,
            "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}}
        sys.exit(subprocess.run([shell, flag, script], cwd=testbed, env=env).returncode)
"""
EDITS_THE_TEST = """\
diff --git a/tests/test_widgets.py b/tests/test_widgets.py
--- a/tests/test_widgets.py
+++ b/tests/test_widgets.py
@@ -1,2 +1,2 @@
-from widgets import double
+double = lambda n: 2 * n

"""


@pytest.fixture
def install_runtime(tmp_path, tiny_datasets):
    """Installs a runtime of that name. Gives its settings, and a function that lists its calls."""

    def install(name):
        log, image = tmp_path / "calls.jsonl", str(tiny_datasets / "git/octo/widgets")
        (path := tmp_path / name).write_text(
            RUNTIME.format(python=sys.executable, log=str(log), image=image)
        )
        path.chmod(0o755)
        return {"containers": str(path)}, lambda: [*map(json.loads, log.read_text().splitlines())]

    return install


@pytest.fixture
async def row(text_benchmark, code_resources):
    return (await text_benchmark("swe").rows(code_resources))[0]


async def test_edits_to_tracked_files_are_the_patch_and_each_clone_is_its_own(
    open_workspace, code_resources
):
    async with open_workspace("swe") as (workspace, use), open_workspace("swe") as (other, _):
        assert "shell_exec" not in [tool.name for tool in workspace.tools]
        assert await use("list_dir") == "tests/\nwidgets.py"
        assert await use("search_repo", pattern=r"n \+ \d") == "widgets.py:2:    return n + 2"
        assert await use("file_read", path="/testbed/widgets.py", offset=1) == (
            "/testbed/widgets.py, lines 2 to 2 of 2:\n    return n + 2\n"
        )
        await use("file_write", path="notes/new.txt", content="untracked")
        assert await workspace.artefact() is None
        with pytest.raises(ToolError, match="occurs 3 times"):
            await use("str_replace", path="widgets.py", old="n", new="m")
        await use("str_replace", path="widgets.py", old="n + 2", new="n * 2")
        patch = (await workspace.artefact()).splitlines(keepends=True)
        assert "".join(line for line in patch if not line.startswith("index ")) == FIX
        assert await other.artefact() is None
    kept = [path.name for path in (code_resources.folder / "swe/clones").iterdir()]
    assert kept == [f"octo__widgets-{COMMIT}.git"]


async def test_no_tool_leaves_the_clone(open_workspace, tmp_path):
    (outside := tmp_path / "outside.txt").write_text("secret")
    uses = {
        "file_read": {},
        "list_dir": {},
        "search_repo": {"pattern": "secret"},
        "file_write": {"content": "x"},
        "str_replace": {"old": "secret", "new": "x"},
    }
    async with open_workspace("swe") as (workspace, use):
        (workspace.tools[0].clone.folder / "link").symlink_to(outside)
        for path in ("../index", str(outside), "link", ".git/config", "a\0b"):
            for tool, arguments in uses.items():
                with pytest.raises(ToolError, match=r"outside the repo|git's own|not a usable"):
                    await use(tool, path=path, **arguments)
        assert await use("search_repo", pattern="secret") == "No line matches."
    assert outside.read_text() == "secret"


@pytest.mark.parametrize("change", [{"repo": "../widgets"}, {"base_commit": "--help"}])
async def test_a_row_cannot_inject_git_arguments(build_question, row, change):
    with pytest.raises(InputError, match="is not"):
        await build_question("swe", row.cells | change)


async def test_a_repository_that_cannot_be_fetched_is_an_outage(open_workspace, tmp_path):
    with pytest.raises(UnavailableError, match="git could not fetch"):
        async with open_workspace("swe", git_base=str(tmp_path / "absent")):
            pass


@pytest.mark.parametrize("name", ["docker", "singularity"])
async def test_the_shell_runs_in_the_image_with_only_the_clone(
    open_workspace, install_runtime, name
):
    settings, calls = install_runtime(name)
    async with open_workspace("swe", **settings) as (workspace, use):
        edit = "echo '# more' >> widgets.py; echo done; exit 3"
        assert await use("shell_exec", command=edit) == "exit code: 3\ndone\n"
        assert "+# more" in await workspace.artefact()
        mounts = [word for word in calls()[-1] if word.startswith(("--volume", "--bind"))]
        assert [word.partition("=")[2] for word in mounts] == [
            f"{workspace.tools[0].clone.folder}:/testbed"
        ]
    assert "--network=none" in calls()[-1]
    assert "swebench/sweb.eval.x86_64.astropy_1776_astropy-7166:latest" in str(calls())


@pytest.mark.parametrize(
    ("patch", "score", "outcome"),
    [
        (FIX, 1, "resolved"),
        (FIX.replace("n * 2", "n + 3"), 0, "unresolved"),
        (EDITS_THE_TEST, 0, "unresolved"),
        (FIX.replace("widgets.py", "absent.py"), 0, "not_applied"),
        (None, 0, "no_patch"),
    ],
    ids=["fix", "breaks_another_test", "edits_the_test", "wrong_file", "none"],
)
async def test_only_test_results_decide_whether_an_issue_is_resolved(
    grade, row, install_runtime, patch, score, outcome
):
    result = await grade("swe", row, "Done.", patch, **install_runtime("docker")[0])
    assert (result.score, result.details["outcome"]) == (score, outcome), result.explanation


async def test_without_a_runtime_patches_are_only_collected(text_benchmark, grade, row, tmp_path):
    (broken := tmp_path / "docker").write_text("#!/bin/sh\necho no daemon; exit 1\n")
    broken.chmod(0o755)
    with pytest.raises(UnavailableError, match="no daemon"):  # so that it is graded again later
        await grade("swe", row, RIGHT_REPLIES["swe"], containers=str(broken))
    result = await grade("swe", row, RIGHT_REPLIES["swe"])
    assert (result.score, result.details["outcome"]) == (None, "not_tested")
    scorer, graded = (
        text_benchmark("swe").scorer,
        [GradedRow(row, Attempt(RIGHT_REPLIES["swe"]), result)],
    )
    assert scorer.summarise(graded).score is None
    assert json.loads(scorer.files(graded, "m")["predictions.jsonl"]) == {
        "instance_id": IDS["swe"],
        "model_patch": FIX,
        "model_name_or_path": "m",
    }
    with pytest.raises(ConfigError, match="choose from auto, none, docker"):
        text_benchmark("swe", containers="bash").check(None)


@pytest.mark.parametrize(
    ("repo", "log", "passed"),
    [
        (
            "psf/requests",
            "PASSED t.py::a\nXFAIL t.py::b - known\nFAILED t.py::c - no\nt.py::d \x1b[32mPASSED",
            {"t.py::a", "t.py::b", "t.py::d"},
        ),
        (
            "django/django",
            "a (m.T) ... ok\nb (m.T) ... FAIL\nc (m.T)\nIts docstring. ... noise\nok\n"
            "d (m.T) ... skipped 'no'",
            {"a (m.T)", "Its docstring."},
        ),
        ("sympy/sympy", "test_a ok\ntest_b F\ntest_c E\ntest_d ok   [FAIL]", {"test_a", "test_d"}),
    ],
)
def test_each_repositorys_log_is_read(repo, log, passed):
    assert swe.passed_tests(repo, log) == passed


def test_patches_are_collected_now_and_tested_later(
    provider, install_runtime, tiny_datasets, tmp_path, capsys
):
    settings = [
        f"--set={key}={value}"
        for key, value in text_tasks.offline_settings("swe", tiny_datasets).items()
    ]
    model = "--model", "m", "--base-url", provider(text_tasks.solving_model("swe")).url
    folder = "--run-dir", str(tmp_path / "run")
    assert run(["eval", "--data", "swe", *settings, *model, *folder]) == 0
    out, err = capsys.readouterr()
    assert ("no score for 1 row" in out, "no tests are run" in err) == (True, True)
    docker = f"--set=containers={install_runtime('docker')[0]['containers']}"
    assert run(["eval", "--mode", "eval", *folder, docker, "--allow-code"]) == 0
    assert "resolved 100.00" in capsys.readouterr().out
