"""Plug-in backends, which other packages provide through entry points."""

import uuid

import pytest

from openvlharness.base.errors import ConfigError
from openvlharness.builders.spatial import build_spatial_backends
from openvlharness.builders.tools import build_tools, resolve_backend
from openvlharness.cli.main import run
from openvlharness.config.load import load_config
from openvlharness.runtime import Runtime
from tests.support.build_context import make_build_context
from tests.support.images import as_image
from tests.support.stub_backends import PHOTOS, StubBackends

IMAGE = as_image(PHOTOS[0])
made = []


class PluginBackend(StubBackends):
    def __init__(self, cache_key=None):
        super().__init__()
        self.cache_key = cache_key
        made.append(self)

    def close(self):
        self.calls.append("close")


@pytest.fixture(autouse=True)
def installed_plugin(tmp_path, monkeypatch):
    (info := tmp_path / "mine-1.0.dist-info").mkdir()
    (info / "METADATA").write_text("Metadata-Version: 2.1\nName: mine\nVersion: 1.0\n")
    (info / "entry_points.txt").write_text(
        f"[openvlharness.backends]\nmine = {__name__}:PluginBackend\nempty = builtins:object\n"
        "absent = no_such_module:Thing\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    made.clear()


def backend_config(*tools, backend="mine", **options):
    return {"capabilities": {"tools": {t: {"backend": backend, "options": options} for t in tools}}}


def test_one_object_serves_every_tool_that_names_it_and_is_closed():
    tools = "grounding", "ocr", "depth", "camera_pose", "text_search", "image_search", "web_visit"
    with Runtime() as runtime:
        parts = make_build_context(backend_config(*tools), runtime)
        assert len(build_tools(parts)[0]) == len(tools) + 3  # search, page view and box editing
        wired, [mine] = build_spatial_backends(parts), made
        assert wired.detector is wired.segmenter is mine
        runtime.run(
            resolve_backend("ocr", parts.config.capabilities.tools.ocr, parts).read(IMAGE, None)
        )
    assert mine.calls == ["read", "close"]


@pytest.mark.parametrize(("cache_key", "reads"), [(None, 2), ("weights 3", 1)])
def test_a_plugin_backend_is_cached_only_with_a_cache_key(cache_key, reads, context):
    with Runtime() as runtime:
        for key in (cache_key, cache_key, uuid.uuid4().hex):
            parts = make_build_context(backend_config("ocr", cache_key=key), runtime)
            reader = resolve_backend("ocr", parts.config.capabilities.tools.ocr, parts)
            assert runtime.run(reader.read(IMAGE, context)).text == "ÉTÉ 7"
        assert [len(each.calls) for each in made] == [reads, 1]


@pytest.mark.parametrize(
    ("data", "problem"),
    [
        (backend_config("ocr", backend="mien"), r"ocr.backend: 'mien' is not valid here; .*mine"),
        (backend_config("ocr", backend="empty"), "'empty' cannot do ocr: it has no method read"),
        (backend_config("ocr", backend="absent"), "cannot start: ModuleNotFoundError"),
        (backend_config("ocr", colour=1), "cannot start: TypeError.*colour"),
        (backend_config("ocr", backend="ocr", colour=1), "options are for a plug-in backend"),
    ],
)
def test_invalid_plugin_settings_name_the_cause(data, problem, runtime):
    with pytest.raises(ConfigError, match=problem):
        build_tools(make_build_context(data, runtime))


@pytest.mark.filterwarnings("error")
def test_plugin_settings_round_trip():
    loaded = load_config(backend_config("grounding", cache_key="a"))
    assert load_config(loaded.model_dump(mode="json", exclude_unset=True)) == loaded


def test_a_plugin_backend_is_listed(capsys):
    assert run(["list", "backends"]) == 0
    rows = {line.split()[0]: line for line in capsys.readouterr().out.splitlines()}
    assert "plug-in" in rows["mine"]
    assert "mapanything" in rows["reconstruct"]
