"""The code strategy: plan, write and run cells, reflect, and force an answer at a limit. Also
its two baselines without tools.
"""

from __future__ import annotations

import asyncio
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from openvlharness.agents.code import cells
from openvlharness.agents.code import prompt as code_prompt
from openvlharness.agents.code.cells import run_cell
from openvlharness.agents.code.kernel import KernelSession
from openvlharness.agents.code.kernel.calls import AskVlm
from openvlharness.agents.code.parsing import (
    MalformedReplyError,
    ParsedStep,
    extract_boxed_answer,
    parse_step,
    tool_call_to_code,
)
from openvlharness.agents.code.prompt import MessageHistory, prepare_message
from openvlharness.agents.code.state import (
    LimitReached,
    ResolvedCodeSettings,
    ReviewChecklist,
    RunState,
)
from openvlharness.agents.strategy import (
    ConversationState,
    DirectStrategy,
    OutOfRoundsError,
    Strategy,
)
from openvlharness.agents.types import FormatError
from openvlharness.base.errors import RejectedError, UnavailableError
from openvlharness.base.files import load_prompt
from openvlharness.base.parsing import final_object
from openvlharness.base.text import one_line
from openvlharness.context import Context
from openvlharness.models.types import (
    ChatMessage,
    MessagePart,
    ModelReply,
    ModelRequest,
    TruncatableText,
)
from openvlharness.tools.base import Toolbox

MAX_FORCED_IMAGES = 4
MAX_FORCED_MESSAGES = 10
OPTION_PATTERN = re.compile(r"(?:^|\s)\(?([A-Z])[.):]\s", re.MULTILINE)
CHOICE_PATTERN = re.compile(r"""(?i:answer(?: is| would be|:))[\s*("']*([A-Z])\b(?! [a-z])""")
STEP_HEADING = re.compile(r"\*\*(Code|Tool Call):?\*\*", re.IGNORECASE)


async def force_answer(
    dialogue: ConversationState, attempt: RunState, history: Sequence[ChatMessage]
) -> str:
    """A rejected submission, or a reading of the evidence, or an option that the model named."""
    if attempt.rejected_answer is not None:
        return attempt.rejected_answer
    named = _last_mentioned_option(dialogue.question.text, history[-MAX_FORCED_MESSAGES:])
    try:
        return await _answer_from_evidence(dialogue, attempt) or named
    except (RejectedError, UnavailableError):
        if not named:
            raise
        return named


async def _answer_from_evidence(dialogue: ConversationState, attempt: RunState) -> str:
    settings = attempt.settings
    parts: list[MessagePart] = [
        *prepare_message(dialogue.messages[-1], settings.image_long_edge).parts
    ]
    if attempt.findings:
        parts.append(TruncatableText("\n\n".join(["What the code found:", *attempt.findings])))
    parts += attempt.shown_images[-MAX_FORCED_IMAGES:]
    prompt = load_prompt(__package__, "forced")
    reply = await dialogue.ask_once(prompt, parts, sampling=settings.sampling.general)
    answer = extract_boxed_answer(reply.text)
    return "" if STEP_HEADING.search(answer) or reply.finish == "refused" else answer


def _last_mentioned_option(question: str, messages: Sequence[ChatMessage]) -> str:
    """A letter that the question offers, in the model's prose: its code may name every option."""
    offered = OPTION_PATTERN.findall(question)
    said = "\n".join(STEP_HEADING.split(m.text)[0] for m in messages if m.role == "assistant")
    return next(
        (letter for letter in reversed(CHOICE_PATTERN.findall(said)) if letter in offered), ""
    )


CHECKLIST_HEADING = re.compile(r"^[#* ]*CHECKLIST[*: ]*(?=$|[\[`])", re.IGNORECASE | re.MULTILINE)


async def make_plan(
    dialogue: ConversationState, api: str, settings: ResolvedCodeSettings
) -> tuple[str, ReviewChecklist]:
    """Either may be empty: the work goes on without. Only reflection has use for a checklist."""
    plan, listed, checklist = "", "", ReviewChecklist()
    wanted = load_prompt(__package__, "checklist") if settings.reflects else ""

    async def ask(prompt: str, *more: str) -> str:
        earlier = (
            ChatMessage(turn.role, (turn.text or "(a picture)",)) for turn in dialogue.messages[:-1]
        )
        parts = (f"Question: {dialogue.messages[-1].text}", *dialogue.format_instruction, *more)
        messages = [*earlier, ChatMessage("user", tuple(filter(None, parts)), purpose="question")]
        sampling = settings.sampling.planning
        return (await dialogue.ask(prompt, messages, role="planner", sampling=sampling)).text

    try:
        if settings.plans:
            prompt = "\n\n".join(filter(None, (load_prompt(__package__, "planner"), wanted, api)))
            plan, listed, *_ = [*CHECKLIST_HEADING.split(await ask(prompt), maxsplit=1), ""]
        if wanted and not (checklist := ReviewChecklist.parse(listed)).items:
            broken = listed.strip() and f"This checklist does not parse, so mend it:\n{listed}"
            checklist = ReviewChecklist.parse(await ask(wanted, plan and f"Plan:\n{plan}", broken))
    except (RejectedError, UnavailableError) as error:
        lacking = "a checklist" if plan or not settings.plans else "a plan"
        dialogue.context.degrade("no_plan", f"Going on without {lacking}: {error}")
    return plan.strip(), checklist


MAX_CONCERN_CHARS = 1500


@dataclass(frozen=True)
class ReviewResult:
    """With no `concern`, all is well. If it `failed`, the concern says why there is no verdict."""

    concern: str = ""
    failed: bool = False


async def review_progress(
    history: MessageHistory, attempt: RunState, dialogue: ConversationState
) -> None:
    review = await _request_review("the work so far", history, attempt)
    if review.failed:
        dialogue.context.degrade("no_review", f"Going on, though {review.concern}")
    elif review.concern:
        warning = f"A reviewer warns: {review.concern}"
        dialogue.context.note("concern", warning)
        attempt.findings.append(warning)
        history.add_feedback(warning)


async def review_answer(
    answer: str, history: MessageHistory, attempt: RunState, dialogue: ConversationState
) -> bool:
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
        if not (why := (await _request_review(subject, history, attempt)).concern):
            return True
        if not attempt.may_reject:
            dialogue.context.degrade("doubted", f"The answer stands in spite of this: {why}")
            return True
        attempt.rejected_answer, advice = answer, ("Check it, then submit again.",)
    dialogue.context.note("answer_rejected", f"The answer was sent back: {why}")
    history.add_feedback(f"Your answer was not accepted: {why}", *advice)
    return False


async def _request_review(subject: str, history: MessageHistory, attempt: RunState) -> ReviewResult:
    """It shares the loop's prompt and history, and so its cache. It updates the checklist."""
    request = load_prompt(__package__, "reviewer").replace("{subject}", subject)
    turn = ChatMessage("user", tuple(filter(None, (request, str(attempt.checklist)))))
    try:
        reply = await history.ask(attempt.settings.sampling.reflection, turn, role="reviewer")
    except (RejectedError, UnavailableError) as error:
        return ReviewResult(f"the review failed ({error})", failed=True)
    verdict = final_object(reply.text, "status")
    if (status := str(verdict.get("status")).lower()) not in ("ok", "concern"):
        return ReviewResult("the review gave no verdict", failed=True)
    attempt.checklist.apply(verdict.get("checklist_ops"))
    said = " ".join(str(verdict.get(key) or "") for key in ("explanation", "suggestion"))
    concern = one_line(said, MAX_CONCERN_CHARS) or "no reason was given"
    return ReviewResult(concern if status == "concern" else "")


SessionFactory = Callable[[AskVlm, Toolbox], KernelSession]

PLAN_PREAMBLE = "A plan, made without seeing the images. Depart from it where the evidence says so."
CONTEXT_WINDOW_LIMIT = LimitReached("context_window", "the end of the model's context window")


class CodeStrategy(Strategy):
    """The kernel, with its variables, lasts until `close`. Each question has budgets of its own."""

    name = "code"
    keeps_history = True
    submits_answer = True

    def __init__(
        self,
        dialogue: ConversationState,
        prompt: str | None,
        settings: ResolvedCodeSettings,
        session: SessionFactory,
    ) -> None:
        self._settings = settings
        super().__init__(dialogue, prompt)
        self._new_session = session
        self._history = MessageHistory(dialogue, self.prompt, settings)
        self._run_state = RunState(settings)
        self._earlier_steps = 0

    def default_prompt(self) -> str:
        return code_prompt.editable_prompt(self._settings)

    async def close(self) -> None:
        await self._session.close()

    async def step(self) -> ModelReply | None:
        if is_new := self._history.sync(self._session):
            self._earlier_steps += self._run_state.step
            self._run_state, self.termination = RunState(self._settings), None
        budget = self.state.context.budget
        if limit := self._run_state.limit_reached(budget):
            return await self._force_answer(limit)
        try:
            async with asyncio.timeout(budget.tool_seconds_left):
                if is_new:
                    await self._plan()
                answer = await self._take_step()
        except TimeoutError:
            return await self._force_answer(LimitReached.from_budget(budget))
        except RejectedError as error:
            if error.reason != "too_long":
                raise
            return await self._force_answer(CONTEXT_WINDOW_LIMIT)
        if answer is None:
            return None
        self.termination = "completed"
        return ModelReply(ChatMessage("assistant", (answer,)))

    async def _take_step(self) -> str | None:
        """Write a cell, run it and report on it. The answer, if it submits one that stands."""
        dialogue, history, attempt = self.state, self._history, self._run_state
        attempt.step += 1
        if (reply := await self._query_model()) is None or (
            move := self._parse_reply(reply)
        ) is None:
            return None
        outcome, report = await run_cell(move, self._session, attempt, dialogue.context)
        history.add_step(cells.history_text(move, outcome, self._settings))
        history.add_feedback(*report, cells.budget_footer(attempt))
        if outcome.answer:
            answer = outcome.answer.text
            return answer if await review_answer(answer, history, attempt, dialogue) else None
        if attempt.due_for_review:
            await review_progress(history, attempt, dialogue)
        return None

    async def _plan(self) -> None:
        api = code_prompt.api_prompt(self._session, self._settings)
        plan, self._run_state.checklist = await make_plan(self.state, api, self._settings)
        if parts := [text for text in (plan, str(self._run_state.checklist)) if text]:
            self._history.add_plan(PLAN_PREAMBLE, *parts)

    async def _query_model(self) -> ModelReply | None:
        """An outage costs a step, unless it is the second in a row or there is no work to save."""
        attempt = self._run_state
        try:
            reply = await self._history.ask(self._settings.sampling.main)
        except UnavailableError as error:
            attempt.outages += 1
            if attempt.step == 1 or attempt.outages > 1:
                raise
            self.state.context.degrade("step_lost", f"Step {attempt.step} was lost: {error}")
            return None
        attempt.outages = 0
        if reply.finish == "refused":
            raise RejectedError(f"the model refused: {reply.text or 'no reason'}", "refused")
        return reply

    def _parse_reply(self, reply: ModelReply) -> ParsedStep | None:
        """A malformed reply costs its step, and counts as a failure."""
        attempt = self._run_state
        try:
            move = parse_step(reply.text or reply.reasoning, self._settings.last_heading)
            if self._settings.executor == "react":
                result = f"result_{self._earlier_steps + attempt.step}"
                move = replace(
                    move, code=tool_call_to_code(move.action, self._session.callables, result)
                )
        except MalformedReplyError as error:
            attempt.malformed_replies += 1
            problem = f"{error}" + (", and it was cut off" if reply.finish == "length" else "")
            self.state.context.note("malformed", f"Step {attempt.step} ran nothing: {problem}")
            self._history.add_feedback(
                cells.malformed_feedback(problem, attempt), cells.budget_footer(attempt)
            )
            return None
        attempt.malformed_replies = 0
        return move

    async def _force_answer(self, limit: LimitReached) -> ModelReply:
        self.termination = limit.reason
        self.state.context.degrade(
            "limit", f"Reached {limit.description}; giving the best answer yet"
        )
        if answer := await force_answer(self.state, self._run_state, self._history.messages):
            return ModelReply(ChatMessage("assistant", (answer,)))
        raise OutOfRoundsError(f"reached {limit.description} without an answer")

    @cached_property
    def _session(self) -> KernelSession:
        """Made at the first step, when the question's own tools are known. It starts nothing."""
        return self._new_session(self._ask_vlm, self.state.toolbox)

    async def _ask_vlm(self, role: str, messages: tuple[ChatMessage, ...], context: Context) -> str:
        """A cell's `vlm` call, which sees none of the history."""
        sent = tuple(
            prepare_message(message, self._settings.image_long_edge) for message in messages
        )
        sampling = getattr(self._settings.sampling, role) | context.sampling
        request = ModelRequest(sent, role=role, sampling=sampling, seed=context.seed)
        async with asyncio.timeout(self._settings.vlm_seconds):
            reply = await self.state.model.complete(request, context)
        return reply.text or reply.reasoning


class BaselineStrategy(DirectStrategy):
    """`cot` reasons and boxes its answer. `direct` has no system prompt, only a closing line."""

    def __init__(
        self,
        dialogue: ConversationState,
        prompt: str | None,
        settings: ResolvedCodeSettings,
    ) -> None:
        self._settings = settings
        super().__init__(dialogue, prompt)

    def default_prompt(self) -> str:
        return load_prompt(__package__, f"baseline_{self._settings.baseline}")

    async def step(self) -> ModelReply:
        parts = prepare_message(self.state.messages[-1], self._settings.image_long_edge).parts
        prompt, parts = (
            (self.prompt, parts)
            if self._settings.baseline == "cot"
            else ("", (*parts, self.prompt))
        )
        reply = await self.state.ask_once(prompt, parts, sampling=self._settings.sampling.general)
        return replace(
            reply, message=replace(reply.message, parts=(extract_boxed_answer(reply.text),))
        )


@dataclass(frozen=True)
class CodeEnvironment:
    """What an agent needs to run the code strategy: its settings and a kernel factory."""

    settings: ResolvedCodeSettings
    new_session: SessionFactory
    unavailable_reason: Callable[[], str | None] = lambda: None
    """Returns why code cannot run on this machine, or None if it can."""
