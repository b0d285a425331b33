"""Writing configuration overrides back as flags."""

from openvlharness.cli.main import command_parser
from openvlharness.cli.options import overrides_from_args
from openvlharness.config.flags import solver_flags
from openvlharness.config.load import ConfigOverrides


def test_the_flags_parse_to_the_same_overrides():
    options = ConfigOverrides(model="m", tools=[], team_size=3, checked_only=True, cache="off")
    args = command_parser("chat").parse_args(solver_flags("my file.yaml", options))
    assert (args.config, overrides_from_args(args)) == ("my file.yaml", options)


def test_a_password_is_left_out():
    options = ConfigOverrides(base_url="https://ann:hunter2@models.example/v1")
    flag, url = solver_flags(None, options)
    assert (flag, "models.example" in url, "hunter2" in url) == ("--base-url", True, False)
