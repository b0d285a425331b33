import pytest

from tests.support.images import SquareFinder, SquareMasker


@pytest.fixture
def code_agent_for(agent_for):
    """Builds a code agent that finds coloured squares. Keywords are its `code:` settings."""

    def build(server, config=None, *, entry=None, options=None, **settings):
        config = {**(config or {}), "code": {"planning": False, **settings}}
        backends = {"grounding": SquareFinder(), "masks": SquareMasker()}
        defaults = {"strategy": "code", "tools": ["grounding"], "backends": backends}
        return agent_for(server, config, entry=entry, **defaults | (options or {}))

    return build
