"""Write the paper presets into the package, and link every preset into configs/agent.

Each file is complete, so that a user can copy one file and edit it.
"""

from __future__ import annotations

import os
from pathlib import Path
from typing import Any

import yaml

from openvlharness.config.documents import PRESET_FOLDER

HERE = Path(__file__).resolve().parent


def paper_presets() -> dict[str, str]:
    """The text of each OpenVLHarness preset, by file name."""
    source = yaml.safe_load((HERE / "paper_presets.yaml").read_text("utf-8"))
    files = {}
    for name, changes in source["presets"].items():
        preset = deep_merge(source["shared"], changes)
        model = preset["services"]["models"]["orchestrator"]["alias"]
        files[f"{name}_paper.yaml"] = (
            f"# The OpenVLHarness paper's setup with {model}.\n"
            "# Generated from configs/paper_presets.yaml. To change it, work on a copy.\n"
        ) + yaml.safe_dump(preset, sort_keys=False)
    return files


def spatialclaw_presets() -> dict[str, str]:
    """The text of each SpatialClaw preset, by file name."""
    source = yaml.safe_load((HERE / "spatialclaw_presets.yaml").read_text("utf-8"))
    return {
        f"spatialclaw_{model}.yaml": (
            f"# The SpatialClaw paper's setup with {model}.\n"
            "# Generated from configs/spatialclaw_presets.yaml. To change it, work on a copy.\n"
        )
        + yaml.safe_dump(
            deep_merge(
                source["shared"], {"services": {"models": {"orchestrator": {"name": model}}}}
            ),
            sort_keys=False,
        )
        for model in source["models"]
    }


def deep_merge(base: Any, override: Any) -> Any:
    if not (isinstance(base, dict) and isinstance(override, dict)):
        return override
    return {**base, **{key: deep_merge(base.get(key), value) for key, value in override.items()}}


def main() -> None:
    for name, text in (paper_presets() | spatialclaw_presets()).items():
        (PRESET_FOLDER / name).write_text(text, "utf-8")
    for file in PRESET_FOLDER.glob("*.yaml"):
        link = HERE / "agent" / file.name
        link.unlink(missing_ok=True)
        link.symlink_to(os.path.relpath(file, link.parent))


if __name__ == "__main__":
    main()
