"""A JSON object with no schema (`json_object`), from a model that cannot write JSON."""

from __future__ import annotations

import re
from typing import Any

from openvlharness.agents.field_values import says_absent
from openvlharness.agents.form import Ask, Form
from openvlharness.base.json_text import json_values
from openvlharness.base.numbers import json_number
from openvlharness.base.quantities import parse_quantity
from openvlharness.base.text import Json

MAX_KEYS = 20
_KEY = r"""["'`]?[^\W\d]\w*["'`]?"""
_LISTED_KEYS = re.compile(
    rf"\b(?:keys?|fields?|properties)\b:? (?:named |called )?"
    rf"({_KEY}(?:(?:,? and |, ){_KEY}){{0,{MAX_KEYS}}})(?=[.;:?!)\n]|$)",
    re.IGNORECASE,
)
_TEMPLATE = re.compile(r"\{[^{}]*\}")
# "Reply in JSON" makes a tiny model write something that only looks like it.
_JSON_REQUEST = re.compile(
    r"[,;]? ?(?:\b(?:and|please) )?(?:\b(?:answer|reply|respond|return|output|give|use)(?: \w+)? )?"
    r"(?:\b(?:in|as|with|using) )?(?:\b(?:an?|valid|only) )*\bJSON\b"
    r"[^.?!\n]{0,200}(?:\.|(?=[?!\n])|$)",
    re.IGNORECASE,
)


def is_free_object(schema: Json) -> bool:
    """Whether `schema` allows every object, and says nothing of its keys."""
    said = schema.keys() - {"type", "title", "description", "$schema", "additionalProperties"}
    return (
        schema.get("type") == "object"
        and not said
        and schema.get("additionalProperties", {}) in (True, {})
    )


async def fill_free_object(question: str, system: str, ask: Ask) -> Json:
    """The keys that the prompt names, or else the key "answer". Empty if there is no reply."""
    keys = _named_keys(question) or _named_keys(system) or ["answer"]
    plain = _JSON_REQUEST.sub("", _TEMPLATE.sub("JSON", question)).strip(" ,:\n")
    if len(plain.split()) < 2:
        plain = question if keys == ["answer"] else f"What is the {keys[0]}?"
    properties = {key: {"type": "string"} for key in keys}
    form = Form({"type": "object", "properties": properties, "required": keys})
    replies: dict[str, str] = await form.fill(plain, ask)
    if len(keys) == 1 and replies:
        written = [value for value in json_values(replies[keys[0]]) if isinstance(value, dict)]
        if written and written[-1]:
            return written[-1]
    if keys == ["answer"] or not replies:
        return {key: _scalar(reply) for key, reply in replies.items()}
    return {
        k: None if says_absent(replies.get(k, "")) else _named_value(k, replies[k]) for k in keys
    }


def _named_keys(prompt: str) -> list[str]:
    """From a template such as {"shop": ..., "total": ...}, or from "the keys shop and total"."""
    if "json" not in prompt.lower() and "{" not in prompt:
        return []
    keys = re.findall(r"""["'](\w[\w ]{0,40})["'] ?:""", " ".join(_TEMPLATE.findall(prompt)))
    if not keys and (listed := _LISTED_KEYS.search(prompt)):
        keys = [key for key in re.findall(r"\w+", listed[1]) if key != "and"]
    return list(dict.fromkeys(keys))[:MAX_KEYS]


def _named_value(key: str, reply: str) -> Any:
    """Without the words that repeat the key, as in "The total is 4.50"."""
    name = re.escape(key.replace("_", " "))
    return _scalar(re.sub(rf"(?i)^(?:the )?{name}(?: is| are|:) +(?=\S)", "", reply))


def _scalar(reply: str) -> Any:
    """A number if the reply is nothing else. A code such as 007, or a unit, keeps it text."""
    quantity = parse_quantity(reply) if re.fullmatch(r"-?(?!0\d)\d+(?:\.\d+)?", reply) else None
    return json_number(quantity.value) if quantity else reply
