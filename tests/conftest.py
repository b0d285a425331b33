import gc
import os
import uuid
from contextlib import ExitStack
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

from openvlharness import Runtime, build_agent
from openvlharness.base.http import HttpClient
from openvlharness.models import weights
from openvlharness.models import weights as model_batches
from tests.support.http import serve_http
from tests.support.providers import Provider

ROOT = Path(__file__).parent.parent

os.environ["OVL_CACHE"] = "off"  # for fixtures that outlive a test
os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
os.environ["ORT_DISABLE_TELEMETRY"] = "1"
os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")  # a Runtime would, but torch comes first here
gc.set_threshold(100_000)  # as the command does: torch alone brings a million objects

# The same examples every time. `--hypothesis-profile fuzz` draws many more, and new ones.
ALWAYS = {"deadline": None, "database": None, "suppress_health_check": [HealthCheck.too_slow]}
settings.register_profile("fuzz", max_examples=2000, derandomize=False, **ALWAYS)
settings.register_profile("seeded", max_examples=40, derandomize=True, **ALWAYS)
settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def _no_settings_from_the_shell(monkeypatch, tmp_path_factory):
    """Each test also has an empty result cache and data folder of its own."""
    for name in list(os.environ):
        if name.startswith(("OVL_", "JUDGE_")) or name.endswith("_API_KEY"):
            monkeypatch.delenv(name)
    for name in ("OVL_CACHE_DIR", "OVL_DATA_DIR", "LMUData"):
        monkeypatch.setenv(name, str(tmp_path_factory.getbasetemp() / uuid.uuid4().hex))


@pytest.fixture(scope="session")
def examples():
    return ROOT / "examples"


@pytest.fixture(scope="session")
def shared_data():
    folder = ROOT.parent / "shared" / "data"
    if not folder.is_dir():
        pytest.skip("needs the measurement photos in ../shared/data, which are not ours to ship")
    return folder


@pytest.fixture
def provider():
    """Starts scripted model servers. A test fails if one refused a request unexpectedly."""
    started = []

    def start(*script, may_refuse=False, **settings):
        server = Provider(list(script), **settings)
        server.url = stack.enter_context(serve_http(server))
        started.append((server, may_refuse))
        return server

    with ExitStack() as stack:
        yield start
    assert [server.refusals for server, allowed in started if server.refusals and not allowed] == []


@pytest.fixture(scope="session")
def runtime():
    """One for all tests, so that weights are loaded once. Its retries wait only briefly."""
    with Runtime() as shared:
        shared.shared(HttpClient, lambda: HttpClient(initial_backoff=0.005))
        yield shared


@pytest.fixture(autouse=True)
def _no_memory_of_earlier_servers(runtime):
    """The system hands a port out again, and the shared client would know its last server."""
    runtime.http._endpoint_states.clear()


@pytest.fixture
def agent_for(runtime):
    """Builds an agent on a scripted server. `entry` is added to its model's configuration."""

    def build(server, config=None, *, entry=None, tools=("zoom",), **options):
        model = {"base": server.url, **(entry or {})}
        model = model if "alias" in model else {"name": "scripted", **model}
        config = dict(config or {})
        config["services"] = {**config.get("services", {}), "models": {"main": model}}
        return build_agent(config, tools=tools, runtime=runtime, **options)

    return build


@pytest.fixture
def enable_batching(monkeypatch):
    """Once called, local models take batches as on a GPU. The returned list gathers their sizes."""

    def as_on_a_gpu():
        sizes, settle = [], model_batches._run_batch

        async def counting(work, batch):
            sizes.extend([len(batch)] * (not batch[0].future.done()))
            await settle(work, batch)

        monkeypatch.setattr(weights, "default_batch_size", lambda device: 8)
        monkeypatch.setattr(model_batches, "_run_batch", counting)
        return sizes

    return as_on_a_gpu
