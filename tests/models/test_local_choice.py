"""Which model, device and precision are chosen. Accelerators are mocked."""

import asyncio

import pytest

from openvlharness import build_agent
from openvlharness.base.errors import ConfigError, UnavailableError
from openvlharness.context import Context
from openvlharness.models import local as product
from openvlharness.models import weights
from openvlharness.models.local import (
    DEFAULT_CPU_MODEL,
    DEFAULT_GPU_MODEL,
    FALLBACK_MODEL,
    LocalModel,
    missing_default_model,
)
from openvlharness.models.local.engine import upcast_matmuls
from openvlharness.models.weights import WeightsManager, best_device, best_dtype

torch = pytest.importorskip("torch")


def mock_devices(monkeypatch, gpus=0, mps=False):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: gpus > 0)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: gpus)
    monkeypatch.setattr(weights, "_run_cuda_kernel", lambda: None)
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: mps)


@pytest.fixture
def downloadable_models(monkeypatch, tmp_path):
    """The names of the models that can be downloaded."""
    names = {DEFAULT_CPU_MODEL, DEFAULT_GPU_MODEL, FALLBACK_MODEL}
    (tmp_path / "chat_template.jinja").write_text("{{ messages }}")

    async def fetch(name, context, weights):
        if name not in names and (weights or f"{name} configuration" not in names):
            raise UnavailableError(f"cannot download {name}")
        return tmp_path

    monkeypatch.setattr(product, "fetch_model", fetch)
    return names


@pytest.mark.parametrize(
    ("machine", "device", "name"),
    [
        ({}, "auto", DEFAULT_CPU_MODEL),
        ({"gpus": 1}, "auto", DEFAULT_GPU_MODEL),
        ({"mps": True}, "auto", DEFAULT_GPU_MODEL),
        ({"gpus": 1}, "cpu", DEFAULT_CPU_MODEL),
    ],
)
async def test_the_default_suits_the_device(
    downloadable_models, monkeypatch, machine, device, name
):
    mock_devices(monkeypatch, **machine)
    model, context = LocalModel(WeightsManager(), device=device), Context()
    assert (await model.profile(context)).model_id == model.name == name
    assert list(context.trajectory) == []


async def test_only_the_default_falls_back_and_each_question_is_warned_once(
    downloadable_models, monkeypatch
):
    mock_devices(monkeypatch, gpus=1)
    downloadable_models.remove(DEFAULT_GPU_MODEL)
    model = LocalModel(WeightsManager())
    for context in (Context(), Context()):
        await asyncio.gather(model.profile(context), model.profile(context.child("member")))
        [note] = [event.body for event in context.trajectory]
        assert (note.kind, note.degraded, model.name) == ("model_fallback", True, DEFAULT_CPU_MODEL)
        assert f"cannot download {DEFAULT_GPU_MODEL}" in note.text
    with pytest.raises(UnavailableError):
        await LocalModel(WeightsManager(), DEFAULT_GPU_MODEL).profile(Context())


async def test_the_cpu_default_falls_back_to_the_smallest_model(downloadable_models, monkeypatch):
    mock_devices(monkeypatch)
    downloadable_models.remove(DEFAULT_CPU_MODEL)
    model, context = LocalModel(WeightsManager()), Context()
    assert (await model.profile(context)).model_id == FALLBACK_MODEL
    assert [event.body.kind for event in context.trajectory] == ["model_fallback"]
    downloadable_models.remove(FALLBACK_MODEL)
    with pytest.raises(UnavailableError, match=DEFAULT_CPU_MODEL):
        await LocalModel(WeightsManager()).profile(Context())


async def test_a_failed_download_is_retried(downloadable_models):
    model = LocalModel(WeightsManager(), "acme/late")
    with pytest.raises(UnavailableError):
        await model.profile(Context())
    downloadable_models.add("acme/late")
    assert (await model.profile(Context())).model_id == "acme/late"


async def test_a_default_whose_weights_cannot_be_downloaded_falls_back_then(
    downloadable_models, monkeypatch
):
    mock_devices(monkeypatch, gpus=1)
    downloadable_models -= {DEFAULT_GPU_MODEL, DEFAULT_CPU_MODEL}
    downloadable_models.add(f"{DEFAULT_CPU_MODEL} configuration")
    model = LocalModel(WeightsManager())
    assert (await model.profile(Context())).model_id == DEFAULT_CPU_MODEL
    downloadable_models.add(DEFAULT_GPU_MODEL)  # too late: the smaller one's profile is in use
    await model.download(context := Context())
    assert (await model.profile(context)).model_id == FALLBACK_MODEL
    [note] = [event.body for event in context.trajectory]
    assert f"smaller {FALLBACK_MODEL}: cannot download {DEFAULT_CPU_MODEL}" in note.text


@pytest.mark.weights
async def test_the_placeholder_without_torch_behaves_as_the_default_model_would():
    real = await LocalModel(WeightsManager(), DEFAULT_CPU_MODEL).profile(Context())
    placeholder = (await missing_default_model().profile(Context())).model_dump(exclude_unset=True)
    assert placeholder["routing"] == "embeddings"
    assert placeholder == real.model_dump(include=set(placeholder))


def test_wrong_overrides_are_named():
    def with_profile(**profile):
        return {"services": {"models": {"main": {"name": "acme/tiny", "profile": profile}}}}

    with pytest.raises(ConfigError, match="did you mean 'max_side'"):
        build_agent(with_profile(max_sides=1))
    with pytest.raises(ConfigError, match=r"max_side.*greater than 0"):
        build_agent(with_profile(max_side=0))


@pytest.mark.parametrize("device", ["cuda:2", "mps", "gpu", "", "cuda:-1"])
async def test_an_absent_device_is_an_error_before_any_download(
    downloadable_models, monkeypatch, device
):
    mock_devices(monkeypatch, gpus=2)
    assert (best_device(), best_device("cuda:1")) == ("cuda", "cuda:1")
    with pytest.raises(ConfigError, match="choose from auto"):
        await LocalModel(WeightsManager(), "acme/absent", device=device).profile(Context())


@pytest.mark.parametrize("native", [True, False])
def test_bfloat16_is_used_only_where_it_is_native(monkeypatch, native):
    monkeypatch.setattr(torch.cpu, "_is_avx512_bf16_supported", lambda: native)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (8 if native else 7, 5))
    assert best_dtype("cpu") == (torch.bfloat16 if native else torch.float32)
    assert best_dtype("cuda:0") == (torch.bfloat16 if native else torch.float16)


@pytest.mark.parametrize("bias", [True, False])
@pytest.mark.parametrize(
    ("kind", "sizes", "shape"),
    [
        ("Linear", (64, 8), (1, 1, 64)),
        ("Linear", (64, 8), (1, 9, 64)),
        ("Conv2d", (3, 8, 4, 4), (1, 3, 8, 8)),
    ],
)
def test_float32_multiplication_keeps_the_results_and_the_small_weights(kind, sizes, shape, bias):
    layer = getattr(torch.nn, kind)(*sizes, bias=bias, dtype=torch.bfloat16)
    inputs = torch.randn(shape, dtype=torch.bfloat16)
    expected = layer(inputs)
    upcast_matmuls(layer)
    torch.testing.assert_close(layer(inputs), expected, atol=0.02, rtol=0.02)
    assert layer.weight.dtype == torch.bfloat16


def test_a_gpu_that_torch_cannot_use_gives_the_cpu_and_one_line(monkeypatch, caplog):
    def fail():
        raise RuntimeError("CUDA error: no kernel image is available\nfor execution")

    mock_devices(monkeypatch, gpus=1)
    monkeypatch.setattr(weights, "_run_cuda_kernel", fail)
    assert (best_device(), best_device()) == ("cpu", "cpu")
    (line,) = caplog.messages
    assert ("no kernel image" in line, "\n" in line) == (True, False)
    with pytest.raises(ConfigError, match="no kernel image"):
        best_device("cuda")


def test_a_driver_that_is_too_old_is_named(monkeypatch):
    mock_devices(monkeypatch)
    monkeypatch.setattr(weights.shutil, "which", lambda name: f"/usr/bin/{name}")
    monkeypatch.setattr(torch.version, "cuda", "13.0")
    assert "needs a driver for CUDA 13.0" in weights.gpu_problem()
