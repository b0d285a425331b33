"""What a job came to, in words that claim no more than its numbers do."""

from __future__ import annotations

from openvlharness.base.text import Json, counted
from openvlharness.evaluation.statistics import SIGNIFICANT
from openvlharness.optimizers.selection import INFRASTRUCTURE


def verdict(view: Json) -> Json:
    """A `tone` (good, bad, warn, idle or busy), a `label`, a `headline` and a `detail`."""
    words = _finished(view) if view["state"] == "finished" else _unfinished(view)
    return dict(zip(("tone", "label", "headline", "detail"), words, strict=True))


def _unfinished(view: Json) -> tuple[str, str, str, str]:
    budget, progress = view["budget"], view["progress"]
    spent = f"{budget['charged']:,} of {counted(budget['maximum'], 'rollout')}"
    if view["state"] == "stopped":
        cause = f"It stopped because: {view['error']}. " if view["error"] else ""
        return "warn", "Not finished", spent, f"{cause}Run the same command again to go on."
    if progress.get("phase", "optimize") != "optimize":
        spent = f"{progress['done']:,} of {counted(progress['total'], 'row')}"
    return "busy", progress.get("doing") or "Starting", spent, "The test rows decide at the end."


def _finished(view: Json) -> tuple[str, str, str, str]:
    test, rows = view["test"], counted(view["test"]["rows"], "test row")
    if not view["selection"]["selected_candidate"]:
        detail = f"{_why_the_seed(view)} The seed scores {test['baseline']:.1f} on {rows}."
        return (
            "warn" if view["search"]["failure_kind"] else "idle",
            "The seed stays",
            "No change",
            detail,
        )
    low, high = test["interval"]
    detail = (
        f"From {test['baseline']:.1f} to {test['deployed']:.1f} on {rows} (95% interval of the "
        f"difference: {low:+.1f} to {high:+.1f}). The new prompts won "
        f"{counted(test['won'], 'row')} and lost {test['lost']:,}."
    )
    headline = f"{test['delta_pp']:+.1f} points"
    if low <= 0 <= high or test["p"] >= SIGNIFICANT:
        return "idle", "Chance could explain the difference", headline, detail
    return ("good", "Better", headline, detail) if low > 0 else ("bad", "Worse", headline, detail)


def _why_the_seed(view: Json) -> str:
    selection, reason = view["selection"], view["selection"]["fallback_reason"]
    if reason == INFRASTRUCTURE:
        return f"The search ended early, on {view['search']['error']}."
    if not reason.startswith("validation_"):
        return f"The candidate could not be validated ({reason})."
    if not any(prompt["changed"] for prompt in view["prompts"]):
        has_tried = len({step["bundle"] for step in view["steps"]}) > 1
        return f"The search {'found no better' if has_tried else 'tried no other'} prompts."
    scores = f"{selection['incumbent']:.1f} against {selection['baseline']:.1f}"
    return f"The best candidate did not beat it on the validation rows: {scores}."
