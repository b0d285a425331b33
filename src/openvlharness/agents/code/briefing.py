"""The system prompt, section by section."""

from __future__ import annotations

from collections.abc import Iterable, Mapping

from openvlharness.agents.code.kernel import SECTIONS as API
from openvlharness.agents.code.kernel import Session
from openvlharness.agents.code.settings import CodeSettings
from openvlharness.base.packaged import prompt_text
from openvlharness.base.text import counted

# These make up the editable prompt. What the loop and the kernel need is added to any edit of it.
METHOD = ("role", "frames_of_reference", "measuring", "evidence")
SECTIONS = (*METHOD, "format", *API, "reserved", "budget")


def method(settings: CodeSettings) -> str:
    return _joined({name: prompt_text(__package__, name) for name in METHOD}, settings)


def api(session: Session, settings: CodeSettings) -> str:
    return _joined(session.sections(), settings)


def system_prompt(editable: str, session: Session, settings: CodeSettings) -> str:
    """What changes with the question comes last, so that a server can cache the rest."""
    sections = dict(session.sections())
    inputs = {"inputs": sections.pop("inputs")} if "inputs" in sections else {}
    reply_format = "format_react" if settings.executor == "react" else "format_code"
    fixed = {
        "format": prompt_text(__package__, reply_format),
        **sections,
        "reserved": f"Never assign to these names: {', '.join(session.reserved)}.",
        "budget": "\n".join(_budget(settings)),
        **inputs,
    }
    return "\n\n".join(filter(None, (editable, _joined(fixed, settings))))


def _budget(settings: CodeSettings) -> Iterable[str]:
    yield "# Budget"
    if settings.steps == 1:
        yield (
            "You have one step, and will not see its output. It must do all the work, cope with "
            "whatever the tools return, and end by calling ReturnAnswer."
        )
    else:
        yield f"You have {settings.steps} steps, the one that calls ReturnAnswer included."
    if settings.max_tool_calls:
        calls = counted(settings.max_tool_calls, "call")
        yield f"You may make {calls} of the perception tools and vlm. Each pass of a loop counts."
    if not settings.show.enabled:
        yield "You will not see what you show. To learn what is in an image, ask vlm."
    elif settings.show.per_step:
        yield f"You can be shown {counted(settings.show.per_step, 'image')} in a step."


def _joined(sections: Mapping[str, str], settings: CodeSettings) -> str:
    texts = (settings.sections.get(name, text) for name, text in sections.items())
    return "\n\n".join(filter(None, texts))
