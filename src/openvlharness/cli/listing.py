"""`ovl list`: the models, tools, presets, benchmarks and optimizers that can be named."""

from __future__ import annotations

import argparse
import json
from collections.abc import Callable, Iterator
from typing import Any, get_args

from openvlharness.base.errors import ConfigError
from openvlharness.cli.output import format_table, print_json

ListingRow = dict[str, str]


def add_list_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("what", nargs="?", choices=LISTS, help="the list to print (default: all)")
    parser.add_argument("--json", action="store_true", help="print JSON in place of tables")


def list_command(args: argparse.Namespace) -> int:
    lists = {name: list(rows()) for name, rows in LISTS.items() if args.what in (None, name)}
    if args.json:
        print_json(lists)
    else:
        print("\n\n".join(format_table(rows) for rows in lists.values()))
    return 0


def _list_models() -> Iterator[ListingRow]:
    from openvlharness.models.types import ModelProfile, load_registry

    for alias, fields in load_registry().aliases.items():
        profile = ModelProfile.model_validate(fields)
        yield {"model": alias, "protocol": profile.adapter, "served as": profile.model_id}


def _list_providers() -> Iterator[ListingRow]:
    from openvlharness.models.types import load_registry

    for prefix, provider in load_registry().providers.items():
        key = provider.key_variable or "-"
        yield {"provider": f"{prefix}/", "key": key, "address": provider.base}


def _list_presets() -> Iterator[ListingRow]:
    from openvlharness.config.documents import list_presets
    from openvlharness.config.load import preset_description

    for name, file in list_presets().items():
        yield {"preset": name, "what it is": preset_description(file)}


def _list_tools() -> Iterator[ListingRow]:
    from openvlharness.builders.context import BuildContext
    from openvlharness.builders.models import ConfiguredModels
    from openvlharness.builders.tools import TOOL_RECIPES, build_tools, plugin_tool_names
    from openvlharness.config.load import ConfigOverrides, load_config
    from openvlharness.runtime import Runtime

    with Runtime() as runtime:
        for key, recipe in TOOL_RECIPES.items():
            # The model is a placeholder that is never contacted; no tool's status depends on it.
            options = ConfigOverrides(
                model="any", base_url="http://127.0.0.1", strategy="tools", tools=[key]
            )
            config = load_config({}, options)
            try:
                build_tools(BuildContext(config, runtime, ConfiguredModels(config, runtime), {}))
                status = "ready" if recipe.local else "ready; on when named"
            except ConfigError as error:
                status = str(error)
            yield {"tool": key, "function": recipe.capability.name, "status": status}
    for name in plugin_tool_names():
        yield {"tool": name, "function": "-", "status": "plug-in; on when named"}


def _list_backends() -> Iterator[ListingRow]:
    from openvlharness.config.schema import BackendsSection, ToolsSection
    from openvlharness.config.tools import plugin_backend_names

    def choices(section: Any, key: str) -> list[str]:
        field = section.model_fields.get(key)
        return [name for name in get_args(field.annotation) if name != "auto"] if field else []

    for tool in ToolsSection.model_fields:
        for name in choices(ToolsSection.section_class(tool), "backend"):
            engines = choices(BackendsSection.model_fields[name].annotation, "engine")
            yield {"backend": name, "for": tool, "engines": ", ".join(engines) or "-"}
    engines = choices(BackendsSection.model_fields["reconstruct"].annotation, "engine")
    yield {"backend": "reconstruct", "for": "the code agent", "engines": ", ".join(engines)}
    for name in plugin_backend_names():
        yield {"backend": name, "for": "plug-in; used when named", "engines": "-"}


def _list_benchmarks() -> Iterator[ListingRow]:
    from openvlharness.benchmarks import catalogue

    for name in catalogue.benchmark_names():
        if benchmark := catalogue.find_benchmark(name):
            scorer = benchmark.scorer
            needs = ["a judge"] if scorer and scorer.judge == "required" else []
            needs += ["--allow-code"] if scorer and scorer.runs_code else []
            yield {"benchmark": name, "needs": ", ".join(needs) or "-", "about": benchmark.about}


def _list_optimizers() -> Iterator[ListingRow]:
    from openvlharness.optimizers.methods import METHODS, method_class

    for method in map(method_class, METHODS):
        settings = method.Settings().model_dump(mode="json")
        defaults = (f"{key}={json.dumps(value)}" for key, value in settings.items())
        yield {
            "optimizer": method.name,
            "about": (method.__doc__ or "").partition("\n")[0],
            "settings": " ".join(defaults).replace('"', "") or "-",
        }


LISTS: dict[str, Callable[[], Iterator[ListingRow]]] = {
    "models": _list_models,
    "providers": _list_providers,
    "tools": _list_tools,
    "backends": _list_backends,
    "presets": _list_presets,
    "benchmarks": _list_benchmarks,
    "optimizers": _list_optimizers,
}
