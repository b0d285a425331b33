"""Scripted task and reflection models for optimizer tests, with a known best prompt."""

import asyncio
import hashlib
import json
import re
import threading
from collections import Counter
from dataclasses import dataclass, field

from openvlharness.base.errors import UnavailableError
from openvlharness.models.request_fitting import ManagedModel
from openvlharness.models.types import ChatMessage, ModelProfile, ModelReply
from openvlharness.trajectory.events import ModelUsage, ToolCall
from tests.support.providers import ScriptedReply, text_of

WINNING_INSTRUCTION = "Consult the almanac."
INFORMED_MARKER = "the almanac says"
TASK_MODEL, REFLECTION_MODEL = "pupil", "coach"
ROLES = {
    "single": ["solver"],
    "independent": ["solver"],
    "decentralized": ["debater"],
    "sequential": ["reader", "looker", "writer"],
    "centralized": ["manager", "looker", "checker"],
}
# Times, and the seals that cover them.
TIMING_FIELDS = (
    r'"(latency_seconds|elapsed_seconds|sha256|\w+_envelope_sha256|\w+\.jsonl)": ?[^,}\n]+'
)


def read_files_without_timings(folder):
    """Return each file's text by relative path, without the fields that vary between runs."""
    files = sorted(path for path in folder.rglob("*") if path.is_file())
    return {
        str(path.relative_to(folder)): re.sub(TIMING_FIELDS, "", path.read_text()) for path in files
    }


def seeded_fraction(*key):
    """Return a pseudo-random number in [0, 1) that depends only on `key`."""
    return int.from_bytes(hashlib.sha256(repr(key).encode()).digest()[:4]) / 2**32


def write_rows(path, train=12, validation=8, test=8):
    """Write a JSONL dataset with splits, in which row n asks "Name item n."."""
    splits = ["train"] * train + ["validation"] * validation + ["test"] * test
    rows = [
        {"id": f"r{n}", "question": f"Name item {n}.", "answer": f"word{n}x", "split": split}
        for n, split in enumerate(splits)
    ]
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def seed_prompt(role):
    return f"ROLE={role}; do your part of the work with care."


def solver_config(topology, base="http://127.0.0.1:1/v1", roles=None, **model):
    """Nothing contacts the default address: `InProcessModel` stands in for its models."""
    roles = roles or ROLES[topology]
    team = {"prompts": {role: seed_prompt(role) for role in roles}}
    if topology in ("sequential", "centralized"):
        team |= {"topology": topology, "roles": {role: f"Be the {role}." for role in roles}}
    elif topology != "single":
        team |= {"topology": topology, "size": 2}
    return {
        "agent": {"strategy": "tools" if topology == "centralized" else "direct"},
        "capabilities": {"tools": {}},
        "services": {"models": {"main": {"name": TASK_MODEL, "base": base, **model}}},
        "team": team,
    }


@dataclass
class ScriptedModels:
    """The scripted task and reflection models. `asked` records every call.

    The task model gets every fourth item right, and all of them once `WINNING_INSTRUCTION` is in
    the prompt of the looker or of the only role. If `improvable` is false, no prompt helps: the
    request's seed alone decides.

    The reflection model writes that instruction only when it is shown a failure, or in one of many
    rewrites without feedback. `override(model, system, text, seed)` may reply instead, or raise.
    """

    improvable: bool = True
    override: object = None
    asked: list = field(default_factory=list)
    _lock: threading.Lock = field(default_factory=threading.Lock)

    def calls(self, model):
        return [call for call in self.asked if call["model"] == model]

    def reply(self, model, system, text, seed, tools=(), **also):
        with self._lock:
            self.asked.append({"model": model, "system": system, "text": text, "seed": seed} | also)
        if self.override and (said := self.override(model, system, text, seed)) is not None:
            return said
        if model == REFLECTION_MODEL:
            return reflection_reply(text, seed)
        if "Reply with one number" in text:
            return "0.9" if INFORMED_MARKER in text.partition("The output to rate")[2] else "3"
        for tool in tools:
            if f"## From {tool.removeprefix('delegate_to_')}" not in text:
                return ScriptedReply(calls=[(tool, {"instructions": "Look into it."})])
        item = int(re.search(r"Name item (\d+)", text)[1])
        is_key = re.search(r"ROLE=(looker|solver|debater);", system)
        knows = self.improvable and (
            (is_key and WINNING_INSTRUCTION in system) or INFORMED_MARKER in text
        )
        is_right = knows or (
            item % 4 == 0 if self.improvable else seeded_fraction(seed, item) < 0.5
        )
        answer = f"<answer>{f'word{item}x' if is_right else 'no'}</answer>"
        return f"{INFORMED_MARKER if knows else 'I guess'} {answer}" + "\nTERMINATE" * bool(tools)

    def over_http(self, body):
        """As an entry of a `Provider`'s script."""
        system = "".join(m["content"] for m in body["messages"] if m["role"] == "system")
        text = text_of({"messages": [m for m in body["messages"] if m["role"] != "system"]})
        tools = [tool["function"]["name"] for tool in body.get("tools", ())]
        return self.reply(body["model"], system, text, body.get("seed"), tools, body=body)


def reflection_reply(text, seed):
    """Return the reflection model's reply, in the format that the optimizer's prompt asks for."""
    prompt = (re.search(r"````\n(.*?)\n````", text, re.DOTALL) or ["", ""])[1]
    idle = f"Remember tip {seed}."
    advice = WINNING_INSTRUCTION if re.search(r"Score 0 of 1.*\nExpected: word", text) else idle
    job = text.rpartition("## Your job")[2]
    if "<answer>A</answer>" in text:
        a, b = text.partition("Output A:")[2].split("Output B:")
        return (
            f"<answer>{'B' if INFORMED_MARKER in b and INFORMED_MARKER not in a else 'A'}</answer>"
        )
    if "VARIANT:" in job:
        return "\n".join(f"VARIANT: {prompt} Way {n}." for n in range(4))
    if "BLAME" in job:
        return "BLAME looker: It looked nothing up.\nBLAME reader: OK"
    if "<lessons>" in job:
        return f"<lessons>\n- Be calm.\n- {advice}\n</lessons>"
    if '"stage_fit"' in job:
        return json.dumps({"progress": {"rating": 3, "reason": "slow"}, "summary": "a guess"})
    if '"strengths"' in job:
        return json.dumps({"score": 4, "edits": {"add": [advice]}, "suggestions": {"result": idle}})
    if "JSON list" in job:
        return json.dumps([WINNING_INSTRUCTION if WINNING_INSTRUCTION in text else idle])
    if "digest" in job:
        advice = (
            WINNING_INSTRUCTION if WINNING_INSTRUCTION in text.partition("Digest:")[2] else idle
        )
        return (
            f"<rules>\n- {advice}\n</rules>"
            if "<rules>" in job
            else f"<prompt>{prompt} {advice}</prompt>"
        )
    if "in another style" in text:
        return f"{prompt} {WINNING_INSTRUCTION if 'as a sceptic' in text else idle}"
    if "must stand alone" in job:
        advice = WINNING_INSTRUCTION if "almanac" in text.partition("The data:")[2] else idle
    elif "have in common" in job:
        return "They are almanac entries." if "Expected answer:\nword" in text else "No idea."
    elif "Sum them up" in job or "Describe in a few" in job:
        return "It is about almanac entries." if "almanac" in text else "No idea."
    if "one fenced block" in job:
        return f"Here it is.\n```text\n{prompt} {advice}\n```"
    if "nothing else" in job:
        return f"{prompt} {advice if 'Add one sentence' in job else idle}"
    return f"<analyse>It guesses.</analyse><prompt>{prompt} {advice}</prompt>"


@dataclass
class InProcessModel:
    """A model client that calls `ScriptedModels` without HTTP. `faults` is its failure rate."""

    scripted_models: ScriptedModels
    name: str
    faults: float = 0
    _tries: Counter = field(default_factory=Counter)

    @classmethod
    def connector(cls, scripted_models, faults=0):
        """In place of `ConfiguredModels._build`."""

        def connect(models, key):
            is_main = key == models._config.main_model
            window = models._config.agent.max_context_length if is_main else None
            name = models._config.services.models[key].name
            return ManagedModel(
                cls(scripted_models, name, faults * (name == TASK_MODEL)), context_window=window
            )

        return connect

    async def profile(self, context):
        return ModelProfile(model_id=self.name, context_window=200_000)

    async def count_tokens(self, text, context):
        return None

    async def complete(self, request, context):
        system = "".join(m.text for m in request.messages if m.role == "system")
        text = "\n".join(m.text for m in request.messages if m.role != "system")
        for _ in range(int(seeded_fraction(request.seed) * 4)):  # so that calls overtake each other
            await asyncio.sleep(0)
        self._tries[key := (request.seed, system)] += 1
        if request.role == "solver" and seeded_fraction(key, self._tries[key]) < self.faults:
            raise UnavailableError("http://127.0.0.1:1/v1 failed (HTTP 500)")
        pictures = [p.image for message in request.messages for p in message.image_parts]
        said = self.scripted_models.reply(
            *(self.name, system, text, request.seed, [tool.name for tool in request.tools]),
            purpose=request.role,
            sampling=context.sampling | request.sampling,
            pictures=pictures,
        )
        said = ScriptedReply(said) if isinstance(said, str) else said
        calls = tuple(ToolCall(f"c{len(text)}", n, a, raw=json.dumps(a)) for n, a in said.calls)
        message = ChatMessage("assistant", (said.text,) if said.text else (), calls)
        return ModelReply(
            message,
            ModelUsage(calls=1, input_tokens=100, output_tokens=10),
            finish=said.finish or "stop",
        )
