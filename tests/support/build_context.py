"""A `BuildContext` for tests that need backends but no agent."""

from openvlharness.builders.context import BuildContext
from openvlharness.builders.models import ConfiguredModels
from openvlharness.config.load import load_config


def make_build_context(data, runtime, **custom_backends):
    config = load_config(data)
    return BuildContext(config, runtime, ConfiguredModels(config, runtime), custom_backends)
