import pytest

from openvlharness.cli.main import run
from tests.support.teams import with_role_markers
from tests.support.text_tasks import no_task_variables, tiny_datasets  # noqa: F401


@pytest.fixture
def ovl(capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("MODEL", "BASE_URL", "API_KEY"):
        monkeypatch.delenv(f"PROMPT_GEN_{name}", raising=False)
    return lambda *arguments: (run(arguments), *capsys.readouterr())


@pytest.fixture
def build_team(agent_for):
    """A team whose prompts name their roles. Other keywords are settings under `team`."""

    def build(server, topology, size=None, *, agent=None, entry=None, options=None, **settings):
        config = settings.pop("config", {}) | {
            "team": {"topology": topology, "size": size, **settings},
            "agent": agent or {},
        }
        return with_role_markers(
            agent_for(server, config, entry=entry, **{"tools": (), **(options or {})})
        )

    return build
