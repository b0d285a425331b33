"""The claims that an answer rests on, which the reviewer ticks off."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Literal

from openvlharness.base.json_text import json_values
from openvlharness.base.text import one_line

MOST_ITEMS = 10
PRIORITIES = ("HIGH", "MEDIUM", "LOW")


@dataclass
class Item:
    description: str
    priority: str
    status: Literal["PENDING", "VERIFIED", "FLAGGED"] = "PENDING"
    note: str = ""


@dataclass
class Checklist:
    items: dict[str, Item] = field(default_factory=dict)

    @classmethod
    def read(cls, text: str) -> Checklist:
        """From the first JSON array in `text` that has items. Empty if there is none."""
        checklist = cls()
        for value in json_values(text):
            for entry in value if isinstance(value, list) else ():
                checklist._add(entry, PRIORITIES)
            if checklist.items:
                break
        return checklist

    def apply(self, operations: object) -> None:
        """The reviewer's `verify`, `flag` and `add`. One that makes no sense is passed over."""
        for operation in operations if isinstance(operations, list) else ():
            if not isinstance(operation, dict):
                continue
            kind = str(operation.get("op", operation.get("action"))).lower()
            item = self.items.get(str(operation.get("item_id")))
            if kind == "add":
                self._add(operation, PRIORITIES[1:])  # only the plan says what matters most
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
        if not isinstance(entry, dict) or len(self.items) == MOST_ITEMS:
            return
        if description := one_line(str(entry.get("description") or "")):
            priority = str(entry.get("priority")).upper()
            item = Item(description, priority if priority in allowed else "MEDIUM")
            self.items[f"chk_{len(self.items) + 1:03}"] = item
