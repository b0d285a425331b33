"""A second look at the work so far, and at each submitted answer."""

from __future__ import annotations

from dataclasses import dataclass

from openvlharness.agents.code.attempt import Attempt
from openvlharness.agents.code.history import History
from openvlharness.agents.dialogue import Dialogue
from openvlharness.agents.question import FormatError
from openvlharness.base.errors import RejectedError, UnavailableError
from openvlharness.base.packaged import prompt_text
from openvlharness.base.text import one_line
from openvlharness.base.verdicts import final_object
from openvlharness.models.messages import Message

CONCERN_CHARS = 1500


@dataclass(frozen=True)
class Review:
    """With no `concern`, all is well. If it `failed`, the concern says why there is no verdict."""

    concern: str = ""
    failed: bool = False


async def review_progress(history: History, attempt: Attempt, dialogue: Dialogue) -> None:
    review = await _review("the work so far", history, attempt)
    if review.failed:
        dialogue.context.degrade("no_review", f"Going on, though {review.concern}")
    elif review.concern:
        warning = f"A reviewer warns: {review.concern}"
        dialogue.context.note("concern", warning)
        attempt.findings.append(warning)
        history.add_feedback(warning)


async def is_accepted(answer: str, history: History, attempt: Attempt, dialogue: Dialogue) -> bool:
    """An answer goes back for its form, or for a reviewer's concern, while there is room."""
    attempt.submissions += 1
    try:
        if dialogue.question.format and attempt.has_attempts_left:
            dialogue.question.format.extract(answer)
    except FormatError as error:
        attempt.findings.append(f"Submitted, but in the wrong form: {answer}")
        why, advice = f"{error}.", dialogue.format_instruction
    else:
        if not attempt.settings.reflects:
            return True
        subject = f"the submitted answer, {one_line(answer)!r}"
        if not (why := (await _review(subject, history, attempt)).concern):
            return True
        if not attempt.may_reject:
            dialogue.context.degrade("doubted", f"The answer stands in spite of this: {why}")
            return True
        attempt.rejected, advice = answer, ("Check it, then submit again.",)
    dialogue.context.note("answer_rejected", f"The answer was sent back: {why}")
    history.add_feedback(f"Your answer was not accepted: {why}", *advice)
    return False


async def _review(subject: str, history: History, attempt: Attempt) -> Review:
    """It shares the loop's prompt and history, and so its cache. It updates the checklist."""
    request = prompt_text(__package__, "reviewer").replace("{subject}", subject)
    turn = Message("user", tuple(filter(None, (request, str(attempt.checklist)))))
    try:
        reply = await history.ask(attempt.settings.roles.reflection, turn, role="reviewer")
    except (RejectedError, UnavailableError) as error:
        return Review(f"the review failed ({error})", failed=True)
    verdict = final_object(reply.text, "status")
    if (status := str(verdict.get("status")).lower()) not in ("ok", "concern"):
        return Review("the review gave no verdict", failed=True)
    attempt.checklist.apply(verdict.get("checklist_ops"))
    said = " ".join(str(verdict.get(key) or "") for key in ("explanation", "suggestion"))
    concern = one_line(said, CONCERN_CHARS) or "no reason was given"
    return Review(concern if status == "concern" else "")
