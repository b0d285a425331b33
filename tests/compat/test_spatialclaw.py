import json
import os
import random
import shlex
from pathlib import Path

import pytest

from openvlharness.benchmarks.spatial.catalogue import benchmarks
from openvlharness.cli.main import command_parser, run
from openvlharness.compat.spatialclaw_config import SpatialClawSettings, model_presets
from openvlharness.config.load import load_config
from openvlharness.evaluation.identity import apply_benchmark_defaults
from tests.support.code_agent import cell_reply, needs_confinement
from tests.support.http import Http
from tests.support.providers import request_images, text_of
from tests.support.spatial_datasets import published_layout, read_vector_rows

UNUSED_URL = "http://127.0.0.1:9/v1"  # nothing here contacts it
# Each of SpatialClaw's settings: a value for its variable, and the native key and value.
NATIVE_KEYS = {
    "llm_model": ("other", "services.models.orchestrator.name", "other"),
    "llm_base_url": (UNUSED_URL, "services.models.orchestrator.base", UNUSED_URL),
    "llm_api_key": ("sk-dummy", "services.models.orchestrator.key", "sk-dummy"),
    "serve_json": ("x/s.json", "services.models.orchestrator.discovery.file", "x/s.json"),
    "vlm_query_timeout_sec": ("7", "code.vlm_seconds", 7),
    "max_steps": ("7", "code.max_steps", 7),
    "max_failures": ("7", "code.max_failures", 7),
    "max_tool_calls": ("7", "code.max_tool_calls", 7),
    "timeout_sec": ("7.5", "code.cell_seconds", 7.5),
    "executor_type": ("react", "code.executor", "react"),
    "enable_planning": ("No", "code.planning", False),
    "condense_errors": ("0", "code.condense_errors", False),
    "max_variable_size_mb": ("7", "code.max_variable_megabytes", 7),
    "enable_reflection": ("YES", "code.reflection.enabled", True),
    "reflect_every_n_steps": ("7", "code.reflection.every_steps", 7),
    "max_total_answer_attempts": ("-1", "code.reflection.max_answer_attempts", None),
    "min_budget_for_answer_reject": ("-1", "code.reflection.min_steps_to_reject", None),
    "tools_to_use": ("SAM3,", "code.tools", ("SAM3",)),
    "reconstruct_backend": ("pi3", "services.tools.reconstruct.engine", "pi3"),
    "reconstruct_max_frames": ("7", "services.tools.reconstruct.max_frames", 7),
    "sam3_max_video_frames": ("7", "services.tools.tracking.max_frames", 7),
    "gpu_server": ("http://127.0.0.1:9", "services.client.base_url", "http://127.0.0.1:9"),
    "gpu_tool_max_retries": ("7", "services.client.retry", 7),
    "video_max_fps": ("2.5", "video.max_fps", 2.5),
    "video_frame_resize_short_edge": ("7", "video.short_edge", 7),
    "image_max_long_edge": ("7", "code.image_long_edge", 7),
    "num_key_frames": ("0", "video.key_frames", 0),
    "enable_sighted_feedback": ("false", "code.show.enabled", False),
    "max_show_images_per_step": ("7", "code.show.per_step", 7),
    "max_show_images_per_session": ("-1", "code.show.per_question", None),
    "show_image_labels": ("false", "code.show.labels", False),
    "enable_logging": ("false", "evaluation.save_images", "none"),
    "generate_report": ("false", "evaluation.save_html", 0),
    "prompt_section_ablations": ('{"exclude": ["budget"]}', "code.prompts.exclude", ("budget",)),
    "da3_model_id": ("my/da3", "services.tools.reconstruct.model", "my/da3"),
    "da3_device": ("cuda:1", "services.tools.reconstruct.device", "cuda:1"),
    "da3_local_files_only": ("1", "services.tools.reconstruct.local_files_only", True),
    "mapanything_model_id": ("my/map", "services.tools.reconstruct.model", "my/map"),
    "mapanything_device": ("cpu", "services.tools.reconstruct.device", "cpu"),
    "mapanything_local_files_only": ("1", "services.tools.reconstruct.local_files_only", True),
}
NATIVE_FLAGS = {
    "benchmark": ("erqa", "data", ["erqa_spatial"]),
    "question_type": ("a, b c", "category", ["a", "b c"]),
    "limit": ("7", "num_examples", 7),
    "sample_ids": ("1,2", "ids", ["1", "2"]),
    "concurrency": ("7", "num_proc", 7),
    "work_dir": ("w", "run_dir", Path("w/spatial_erqa_m")),
}


@pytest.fixture(autouse=True)
def _isolated_environment(monkeypatch, tmp_path):
    """The command sets variables for the native one, which must not outlive the test."""
    monkeypatch.chdir(tmp_path)
    before = dict(os.environ)
    for name in [name for name in os.environ if name.startswith("SPATIAL_AGENT_")]:
        del os.environ[name]
    yield
    os.environ.clear()
    os.environ.update(before)


@pytest.fixture
def translate(capsys):
    """The native command's flags, its configuration, and the warnings."""

    def translated(*words):
        status = run(["compat", "spatialclaw", *words, "--print-only"])
        out, err = capsys.readouterr()
        assert status == 0, err
        native = command_parser("eval").parse_args(shlex.split(out)[2:])
        return native, load_config(native.config), err

    return translated


def write_settings(name, **settings):
    Path(name).write_text(json.dumps(settings))
    return name


def copy_data(name):
    """Copy a test dataset to where SpatialClaw keeps its data."""
    del os.environ["LMUData"]  # noqa: SIM112
    os.environ["HF_HUB_OFFLINE"] = "1"
    folder = Path("data", benchmarks()[name].entry.folder)
    for path, data in published_layout(name)[1].items():
        (file := folder / path).parent.mkdir(parents=True, exist_ok=True)
        file.write_bytes(data.encode() if isinstance(data, str) else data)


def read_predictions(folder):
    return [json.loads(line) for line in Path(folder, "predictions.jsonl").read_text().splitlines()]


def test_the_cases_cover_every_setting():
    assert set(SpatialClawSettings.model_fields) == {
        *NATIVE_KEYS,
        *NATIVE_FLAGS,
        "roles",
        "max_answer_blocks",
    }


@pytest.mark.parametrize("name", [*NATIVE_KEYS, *NATIVE_FLAGS])
def test_each_variable_sets_its_native_key(name, translate):
    text, place, wanted = (NATIVE_KEYS | NATIVE_FLAGS)[name]
    given = {"llm_model": "m", "llm_base_url": "vllm"}
    given |= {"serve_json": "serve.json"} if name == "llm_api_key" else {}
    given |= {"gpu_server": "http://127.0.0.1:9"} if name == "gpu_tool_max_retries" else {}
    given |= {"reconstruct_backend": name.split("_")[0]} if name.startswith(("da3", "map")) else {}
    os.environ.update({f"SPATIAL_AGENT_{k.upper()}": v for k, v in (given | {name: text}).items()})
    native, found, _ = translate("--dataset", write_settings("d.json"))
    for key in place.split("."):
        found = (
            found[key]
            if isinstance(found, dict)
            else getattr(native if name in NATIVE_FLAGS else found, key)
        )
    assert found == wanted


def test_precedence_is_flag_model_file_dataset_file_variable_dotenv(translate):
    steps = ("max_steps", "max_failures", "max_tool_calls", "timeout_sec", "vlm_query_timeout_sec")
    Path(".env").write_text(
        "# mine\n" + "\n".join(f"export SPATIAL_AGENT_{n.upper()}='5'" for n in steps)
    )
    os.environ.update({f"SPATIAL_AGENT_{name.upper()}": "4" for name in steps[:4]})
    dataset = write_settings("d.json", **dict.fromkeys(steps[:3], 3), timeout_sec=None)
    model = write_settings("m.json", **dict.fromkeys(steps[:2], 2))
    code = translate("--dataset", dataset, "--model", model, "--max_steps", "1")[1].code
    found = code.max_steps, code.max_failures, code.max_tool_calls, code.cell_seconds
    assert (*found, code.vlm_seconds) == (1, 2, 3, 4, 5)


def test_a_model_file_expands_variables_and_its_key_is_never_written(translate):
    Path(".env").write_text("MY_KEY=sk-dummy\nSUFFIX=")
    model = write_settings(
        "m.json",
        llm_model="${UNSET_NAME:-big}${SUFFIX:-never}${UNSET_TOO}",
        llm_base_url="${UNSET_URL:-" + UNUSED_URL + "}",
        llm_api_key="${MY_KEY}",
    )
    native, config, warnings = translate("--dataset", "mmsi", "--model", model)
    entry = config.services.models["orchestrator"]
    assert (entry.name, entry.base, entry.key) == ("big", UNUSED_URL, "sk-dummy")
    assert "sk-dummy" not in Path(native.config).read_text() + warnings + str(native)


def test_an_empty_key_falls_back_in_order_with_a_warning(translate):
    words = "--dataset", "mmsi", "--llm_model", "m", "--llm_base_url", UNUSED_URL
    assert translate(*words)[1].services.models["orchestrator"].key == "bearer"
    for variable in ("OPENAI_API_KEY", "NVIDIA_API_KEY"):
        os.environ[variable] = variable.lower()
        _, config, warnings = translate(*words)
        assert config.services.models["orchestrator"].key == variable.lower()
        assert f"is sent {variable}" in warnings


def test_unknown_keys_get_a_warning_and_comment_keys_do_not(translate):
    os.environ["SPATIAL_AGENT_MAX_STEP"] = "3"
    roles = {"mian": {}, "vlm": {"temprature": 0, "top_k": 5}}
    dataset = write_settings(
        "d.json", num_keyframes=8, _note="mine", max_answer_blocks=2, roles=roles
    )
    _, config, warnings = translate("--dataset", dataset)
    for hint in ("max_steps", "num_key_frames", "main", "temperature"):
        assert f"did you mean '{hint}'?" in warnings
    assert "max_answer_blocks has no effect" in warnings
    assert "_note" not in warnings
    assert (config.code.max_steps, config.video.key_frames, config.code.roles.vlm.top_k) == (
        30,
        32,
        5,
    )


@pytest.mark.parametrize(
    ("settings", "words", "message"),
    [
        ({"max_steps": "many"}, [], "d.json: max_steps: should be a valid integer"),
        ({"enable_planning": "on"}, [], "d.json: enable_planning: expected one of true, 1, yes"),
        ({"roles": {"main": 3}}, [], "d.json: roles.main: expected keys with values"),
        ({"benchmark": "vsibnech"}, [], "did you mean 'vsibench'?"),
        ({}, ["--model", "gemma-4-13b"], "is no model file or preset; did you mean 'gemma-4-31b'?"),
        ({}, ["cot_baseline", "--max_steps", "2"], "--max_steps is for run"),
        ({}, ["--llm_base_url", "vllm"], "needs a model name"),
        ({"llm_model": "m"}, ["--llm_base_url", "http://me:pw@127.0.0.1"], "may hold no password"),
    ],
)
def test_invalid_settings_are_a_one_line_error_and_write_nothing(settings, words, message, capsys):
    assert (
        run(["compat", "spatialclaw", "--dataset", write_settings("d.json", **settings), *words])
        == 2
    )
    assert message in capsys.readouterr().err.splitlines()[-1]
    assert not Path("work_dir").exists()


def test_the_21_dataset_presets(translate):
    found = {}
    for name, benchmark in benchmarks().items():
        native, config, _ = translate("--dataset", f"config/{name.removesuffix('_spatial')}.json")
        assert native.data == [name]
        assert config.video == apply_benchmark_defaults(benchmark, load_config({})).video
        found[name] = config.video.max_fps, config.video.key_frames
    assert {name: video for name, video in found.items() if video != (None, 32)} == {
        "mmsivideo": (None, 64),
        **dict.fromkeys(("cvbench", "perceptioncomp", "videomme", "videommev2"), (1, 32)),
    }


def test_the_six_model_names_match_the_native_presets(translate):
    os.environ.update(
        dict.fromkeys(("SAM3_SERVER_URL", "DEPTH_ESTIMATION_SERVER_URL"), "http://127.0.0.1:9")
    )
    assert len(model_presets()) == 6
    for name in model_presets():
        config, ours = (
            translate("--dataset", "mmsi", "--model", name)[1],
            load_config(f"spatialclaw_{name}"),
        )
        assert config.code == ours.code
        assert ours.code.roles.main.max_tokens == 131072
        entry = config.services.models["orchestrator"].model_copy(update={"key": None})
        presets = ours.services.models["orchestrator"].model_copy(update={"key": None})
        assert entry.model_dump() == presets.model_dump()
    Path("spatial_agent").mkdir()
    _, config, warnings = translate("--dataset", "mmsi", "--model", name)
    entry = config.services.models["orchestrator"]
    assert "serve.json yet; the run waits" in warnings
    assert Path(entry.discovery.file) == Path("spatial_agent/logs/serve.json")


def test_sample_ids_override_random_sampling(translate):
    native, *_ = translate("--dataset", "mmsi", "--subsample", "5", "--sample_ids", "7", "8")
    assert (native.ids, native.num_examples, native.shuffle) == (["7", "8"], None, False)


@needs_confinement
def test_the_agent_runs_on_discovered_servers_and_a_second_run_deletes_nothing(provider, capsys):
    copy_data("cvbench")
    code = "ReturnAnswer('B' if len(InputImages_1) == len(InputImages_2) == 2 else 'X')"
    server = provider(cell_reply(code), model="gemma-4-31b", key="bearer")
    entry = {"ip": "127.0.0.1", "port": server.url.rpartition(":")[2]}
    write_settings("serve.json", **{"gemma-4-31b": {"1": entry}})
    os.environ["SPATIAL_AGENT_TOOLS_TO_USE"] = "Reconstruct"
    words = "compat spatialclaw run --dataset cvbench --model gemma-4-31b --subsample 3".split()

    assert run(words) == 0
    assert "Running: LMUData=data ovl eval --config work_dir/" in capsys.readouterr().err
    rows = read_vector_rows("cvbench")
    random.Random(42).shuffle(rows)
    first = read_predictions("work_dir/spatial_cvbench_gemma-4-31b")
    assert {line["sample_id"]: (line["content"], line["result"]) for line in first} == {
        str(row["id"]): ("B", row["answer"] == "B") for row in rows[:3]
    }
    assert server.requests[-1]["chat_template_kwargs"] == {"enable_thinking": True}

    asked = len(server.requests)
    assert run([*words, "--resume"]) == 0
    assert len(server.requests) == asked
    assert run([*words[:-1], "1"]) == 0
    assert len(read_predictions("work_dir/spatial_cvbench_gemma-4-31b_2")) == 1
    assert read_predictions("work_dir/spatial_cvbench_gemma-4-31b") == first


def test_the_baseline_asks_once_for_a_number_without_vllms_options(provider):
    copy_data("vsibench")
    server = provider("It looks like \\boxed{7}")
    words = "compat spatialclaw cot_baseline --dataset vsibench --model qwen3.6-27b --limit 1"
    assert run([*words.split(), "--llm_base_url", server.url, "--max_frames", "4"]) == 0
    (request,) = server.requests
    assert len(request_images(request)) == 4
    assert "one number" in text_of(request)
    assert request["temperature"] == 0.6
    assert "chat_template_kwargs" not in request
    assert read_predictions("work_dir/cot_vsibench_qwen3.6-27b")[0]["result"] == 1


def test_a_run_with_no_answer_exits_with_1(provider, capsys):
    copy_data("cvbench")
    server = provider(Http(400, {"error": {"message": "no pictures here"}}))
    words = "compat spatialclaw cot_baseline --dataset cvbench --model qwen3.6-27b --limit 2"
    assert run([*words.split(), "--llm_base_url", server.url]) == 1
    assert "no row got an answer" in capsys.readouterr().err
    assert {line["result"] for line in read_predictions("work_dir/cot_cvbench_qwen3.6-27b")} == {
        None
    }
