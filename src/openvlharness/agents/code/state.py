"""The code strategy's resolved settings and per-question state: counters, limits and checklist."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace
from typing import Literal, NamedTuple

from openvlharness.agents.code.settings import CodeRolesSection, CodeSection
from openvlharness.base.text import find_json_values, one_line, pluralize
from openvlharness.context import QuestionBudget, SamplingOptions
from openvlharness.models.types import ImagePart

MAX_CHECKLIST_ITEMS = 10
PRIORITIES = ("HIGH", "MEDIUM", "LOW")


class RoleSampling(NamedTuple):
    """The sampling options of each kind of model call; the roles are those of `code.roles`."""

    main: SamplingOptions = SamplingOptions(16384, 0.6)
    planning: SamplingOptions = SamplingOptions(16384, 1.0)
    vlm: SamplingOptions = SamplingOptions(16384, 0.1, enable_thinking=True)
    vlm_grounding: SamplingOptions = SamplingOptions(16384, 0.1, enable_thinking=True)
    general: SamplingOptions = SamplingOptions(32768, 0.6, enable_thinking=False)
    reflection: SamplingOptions = SamplingOptions(2048, 0.6, enable_thinking=True)

    @classmethod
    def resolve(cls, roles: CodeRolesSection, set_by_model: Collection[str]) -> RoleSampling:
        """Merge the configured roles over their defaults.

        The defaults of the options in `set_by_model` are dropped, so that the model's entry in the
        configuration decides those unless a role sets them.
        """
        defaults, resolved = cls(), {}
        for name, configured in roles:
            base = defaults.main if configured else getattr(defaults, name)
            overrides = SamplingOptions(**dict(configured or {}))
            resolved[name] = replace(base, **dict.fromkeys(set_by_model)) | overrides
        return cls(**resolved)


class ResolvedCodeSettings(CodeSection):
    """The `code` section, with its roles merged over their defaults and its prompt files read."""

    sampling: RoleSampling
    prompt_overrides: Mapping[str, str]
    """The replacement text of prompt sections, by name. An empty text leaves a section out."""

    @property
    def steps(self) -> int:
        return 1 if self.executor == "single_pass" else self.max_steps

    @property
    def last_heading(self) -> str:
        """The heading under which a reply gives its action."""
        return "Tool Call" if self.executor == "react" else "Code"

    @property
    def plans(self) -> bool:
        return self.planning and self.steps > 1

    @property
    def reflects(self) -> bool:
        return self.reflection.enabled and self.steps > 1


@dataclass
class ChecklistItem:
    """One claim on the review checklist, with its priority and verification status."""

    description: str
    priority: str
    status: Literal["PENDING", "VERIFIED", "FLAGGED"] = "PENDING"
    note: str = ""


@dataclass
class ReviewChecklist:
    """The claims that the planner lists and the reviewer then verifies, flags or adds to."""

    items: dict[str, ChecklistItem] = field(default_factory=dict)

    @classmethod
    def parse(cls, text: str) -> ReviewChecklist:
        """Read a checklist from the first JSON array in `text` that has items, if there is one."""
        checklist = cls()
        for value in find_json_values(text):
            for entry in value if isinstance(value, list) else ():
                checklist._add(entry, PRIORITIES)
            if checklist.items:
                break
        return checklist

    def apply(self, operations: object) -> None:
        """Apply the reviewer's `verify`, `flag` and `add` operations, skipping invalid ones."""
        for operation in operations if isinstance(operations, list) else ():
            if not isinstance(operation, dict):
                continue
            kind = str(operation.get("op", operation.get("action"))).lower()
            item = self.items.get(str(operation.get("item_id")))
            if kind == "add":
                self._add(operation, PRIORITIES[1:])  # only the planner may set HIGH
            elif kind in ("verify", "flag") and item:
                item.status = "VERIFIED" if kind == "verify" else "FLAGGED"
                item.note = one_line(str(operation.get("note") or ""))

    def __str__(self) -> str:
        lines = [
            f"- {key} [{item.priority}, {item.status}] {item.description}"
            + (f" ({item.note})" if item.note else "")
            for key, item in self.items.items()
        ]
        return "\n".join(["Checklist:", *lines]) if lines else ""

    def _add(self, entry: object, allowed: tuple[str, ...]) -> None:
        if not isinstance(entry, dict) or len(self.items) == MAX_CHECKLIST_ITEMS:
            return
        if description := one_line(str(entry.get("description") or "")):
            priority = str(entry.get("priority")).upper()
            item = ChecklistItem(description, priority if priority in allowed else "MEDIUM")
            self.items[f"chk_{len(self.items) + 1:03}"] = item


@dataclass(frozen=True)
class LimitReached:
    """A limit that ends the code strategy's work on a question and forces an answer."""

    reason: str
    """The answer's `termination_reason`."""
    description: str
    """The limit in words, for messages to the user."""

    @classmethod
    def from_budget(cls, budget: QuestionBudget) -> LimitReached:
        reason = "max_seconds" if budget.tool_seconds_left == 0 else "max_total_tokens"
        return cls(reason, budget.limit_reached or "the time cap")


@dataclass(kw_only=True)
class RunState:
    """The code strategy's counters and collected evidence for one question."""

    settings: ResolvedCodeSettings
    step: int = 0
    malformed_replies: int = 0
    """The number of unparseable replies in a row."""
    outages: int = 0
    """The number of model calls in a row that failed because the server was unavailable."""
    tool_calls: int = 0
    images: int = 0
    submissions: int = 0
    rejected_answer: str | None = None
    checklist: ReviewChecklist = field(default_factory=ReviewChecklist)
    findings: list[str] = field(default_factory=list)
    """The cells' output and the reviewer's warnings, from which a forced answer is made."""
    shown_images: list[ImagePart] = field(default_factory=list)

    @property
    def steps_left(self) -> int:
        return self.settings.steps - self.step

    @property
    def calls_left(self) -> int | None:
        limit = self.settings.max_tool_calls
        return None if limit is None else max(0, limit - self.tool_calls)

    @property
    def images_left(self) -> int | None:
        limit = self.settings.show.per_question
        return None if limit is None else max(0, limit - self.images)

    @property
    def images_this_step(self) -> int | None:
        caps = (self.images_left, self.settings.show.per_step)
        return min((cap for cap in caps if cap is not None), default=None)

    @property
    def due_for_review(self) -> bool:
        every = self.settings.reflection.every_steps
        is_due = self.step > 1 and self.step % every == 0 and self.steps_left > 0
        return self.settings.reflects and is_due

    @property
    def has_attempts_left(self) -> bool:
        limit = self.settings.reflection.max_answer_attempts
        return self.steps_left > 0 and (limit is None or self.submissions < limit)

    @property
    def may_reject(self) -> bool:
        """Whether enough steps and submissions are left for a reviewer to reject an answer."""
        needed = self.settings.reflection.min_steps_to_reject or 0
        return self.has_attempts_left and self.steps_left > needed

    def limit_reached(self, budget: QuestionBudget) -> LimitReached | None:
        """The first failure, tool call, step, token or time limit that is reached, if any."""
        if self.malformed_replies >= self.settings.max_failures:
            replies = pluralize(self.malformed_replies, "malformed reply", "malformed replies")
            return LimitReached("max_failures", f"the limit of {replies} in a row")
        if self.calls_left == 0:
            calls = pluralize(self.tool_calls, "tool call")
            return LimitReached("max_tool_calls", f"the limit of {calls}")
        if self.steps_left <= 0:
            return LimitReached("max_steps", f"the limit of {pluralize(self.step, 'step')}")
        return LimitReached.from_budget(budget) if self.step and budget.limit_reached else None
