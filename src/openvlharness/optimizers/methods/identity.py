"""The no-op optimizer method, which measures the seed prompts as a baseline."""

from __future__ import annotations

from openvlharness.optimizers.methods.method import Method
from openvlharness.optimizers.search import Search


class Identity(Method):
    """Keeps the seed prompts: the baseline, under the same protocol."""

    name = "identity"

    def run(self, search: Search) -> str:
        return "identity_no_search"
