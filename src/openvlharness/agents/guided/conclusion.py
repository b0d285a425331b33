"""Checking a tiny model's wording of a conclusion. It keeps the "3" of "3, 2 and 1"."""

from __future__ import annotations

import re
from dataclasses import replace

from openvlharness.agents.dialogue import Dialogue
from openvlharness.agents.guided.bench import Finding
from openvlharness.agents.guided.objects import OPPOSITE
from openvlharness.agents.guided.video.moments import OPTION, VALUES
from openvlharness.agents.prediction import prediction
from openvlharness.models.messages import Reply

FILLERS = frozenset("the a an at about and then it".split())
NEGATIONS = frozenset({"no", "not", "never", "none"})


def faithful(reply: Reply, finding: Finding, dialogue: Dialogue, *, whole: bool) -> Reply:
    """The conclusion itself, or the option that says it, if the reply lost it.

    Unless it has to be said `whole`, only a reply that contradicts it has lost it.
    """
    wanted, said = finding.conclusion, prediction(reply.text)
    if not whole:
        wanted = wanted or finding.yes_or_no
        if not _contradicts(said, wanted):
            return reply
    lines = dialogue.said[-1].text.lower().splitlines()
    if options := [match for line in lines if (match := OPTION.match(line))]:
        wanted = _letter(wanted, options)
        is_kept = _first_word(said) == wanted
    elif whole:  # a format has its own terms, and its own repair
        is_kept = bool(dialogue.question.format) or _says(said, wanted)
    else:  # a contradiction stands only where the bare conclusion would not fit the format
        is_kept = bool(dialogue.format_instruction)
    if is_kept or not wanted:
        return reply
    dialogue.context.note("conclusion", "The reply lost the conclusion, so that is the answer")
    return replace(reply, message=replace(reply.message, parts=(wanted,)), finish="stop")


def _contradicts(text: str, conclusion: str) -> bool:
    """By another number, or by the opposite word."""
    said = set(_words(text))
    if conclusion.isdecimal():
        return any(word[0].isdigit() for word in said - {conclusion})
    opposites = {**OPPOSITE, "yes": "no", "no": "yes"}
    return any(opposites.get(word) in said and word not in said for word in _words(conclusion))


def _letter(conclusion: str, options: list[re.Match[str]]) -> str:
    """Of the one option that agrees, if there is just one."""
    texts = {_first_word(option[0]): option.string[option.end() :] for option in options}
    fitting = [k for k, text in texts.items() if _says(text, conclusion) or _says(conclusion, text)]
    return fitting[0] if conclusion and len(fitting) == 1 else ""


def _first_word(text: str) -> str:
    return next(iter(re.findall(r"\w+", text.upper())), "")


def _says(text: str, conclusion: str) -> bool:
    """All of its words, in their order, and not denied."""
    said, wanted = _words(text), _words(conclusion)
    rest = iter(said)
    return all(word in rest for word in wanted) and NEGATIONS & set(said) <= set(wanted)


def _words(text: str) -> list[str]:
    words = re.findall(r"\d+(?:\.\d+)?|[^\W\d]+", text.lower().replace("n't", " not"))
    return [str(VALUES.get(word, word)) for word in words if word not in FILLERS]
