"""The generator of docs/reference/kernel.md, from the API manual that the code agent is given."""

from __future__ import annotations

import re

from openvlharness.agents.code.kernel import api_reference
from openvlharness.agents.code.kernel.inputs import KernelInputs


def as_markdown(line: str) -> str:
    """Convert one line of the manual: a member with its description, or a class heading."""
    if member := re.fullmatch(r"- ([\w.]+(?:\(.*?\))?(?: -> [^:]+)?)(: .*)?", line):
        return f"- `{member[1]}`" + re.sub(r"(?<=\w)\[f\]", r"\\[f]", member[2] or "")
    title, _, description = line.partition(":")
    return f"\n## {title.removeprefix('A ')}\n\n{description.strip()}".rstrip() + "\n"


def kernel_page() -> str:
    tools = {
        name: api_reference.public_members(cls) for name, cls in api_reference.TOOL_CLASSES.items()
    }
    sections = api_reference.api_sections(KernelInputs(), {}, tools, [], vlm=True)
    names = ["show", "answer", "vlm", *tools]
    lines = ["Functions:", *(line for name in names for line in sections[name].splitlines())]
    return "\n".join(map(as_markdown, lines)) + "\n\n"
