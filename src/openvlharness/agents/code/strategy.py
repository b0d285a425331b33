"""The code strategy: plan, write and run cells, reflect, and force an answer at a limit.

SpatialClaw's two baselines without tools are here too, since they share its settings.
"""

from __future__ import annotations

import asyncio
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from openvlharness.agents.code import cells
from openvlharness.agents.code.kernel.calls import AskVlm
from openvlharness.agents.code.kernel.session import KernelSession
from openvlharness.agents.code.parsing import (
    MalformedReplyError,
    ParsedStep,
    extract_boxed_answer,
    parse_step,
    tool_call_to_code,
)
from openvlharness.agents.code.prompt import (
    MessageHistory,
    editable_prompt,
    join_sections,
    prepare_message,
)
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
from openvlharness.base.parsing import last_json_object
from openvlharness.base.text import one_line
from openvlharness.context import Context
from openvlharness.models.types import ChatMessage, ModelReply, ModelRequest, TruncatableText
from openvlharness.tools.base import Toolbox
from openvlharness.tools.speech import SpeechTool

MAX_FORCED_IMAGES = 4
MAX_FORCED_MESSAGES = 10
OPTION_PATTERN = re.compile(r"(?:^|\s)\(?([A-Z])[.):]\s", re.MULTILINE)
CHOICE_PATTERN = re.compile(r"""(?i:answer(?: is| would be|:))[\s*("']*([A-Z])\b(?! [a-z])""")
STEP_HEADING = re.compile(r"\*\*(Code|Tool Call):?\*\*", re.IGNORECASE)
CHECKLIST_HEADING = re.compile(r"^[#* ]*CHECKLIST[*: ]*(?=$|[\[`])", re.IGNORECASE | re.MULTILINE)
MAX_CONCERN_CHARS = 1500
PLAN_PREAMBLE = "A plan, made without seeing the images. Depart from it where the evidence says so."
CONTEXT_WINDOW_LIMIT = LimitReached("context_window", "the end of the model's context window")
SessionFactory = Callable[[AskVlm, Toolbox], KernelSession]


@dataclass(frozen=True)
class CodeEnvironment:
    """What an agent needs to run the code strategy: its settings and a kernel factory."""

    settings: ResolvedCodeSettings
    new_session: SessionFactory
    unavailable_reason: Callable[[], str | None]
    """Returns why code cannot run on this machine, or None if it can."""


class CodeStrategy(Strategy):
    """The code agent: the model answers by writing Python cells that run in a persistent kernel.

    The kernel and its variables last until `close`. The step and tool budgets restart with each
    question.
    """

    name = "code"
    keeps_history = True
    submits_answer = True

    def __init__(
        self,
        state: ConversationState,
        prompt: str | None,
        settings: ResolvedCodeSettings,
        new_session: SessionFactory,
    ) -> None:
        self._settings = settings
        super().__init__(state, prompt)
        self._new_session = new_session
        self._history = MessageHistory(state, self.prompt, settings)
        self._run_state = RunState(settings=settings)
        self._earlier_steps = 0

    def default_prompt(self) -> str:
        return editable_prompt(self._settings)

    async def close(self) -> None:
        await self._session.close()

    async def step(self) -> ModelReply | None:
        """Run one step of the loop, planning first for a new question.

        Returns the answer once one is accepted or forced by a limit, and otherwise None.
        """
        if is_new := self._history.sync(self._session):
            self._earlier_steps += self._run_state.step
            self._run_state, self.termination = RunState(settings=self._settings), None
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
        """Have the model write a cell, run it and give feedback. Returns any accepted answer."""
        state, history, run = self.state, self._history, self._run_state
        run.step += 1
        reply = await self._query_model()
        if reply is None or (step := self._parse_reply(reply)) is None:
            return None
        outcome, report = await cells.run_cell(step, self._session, run, state.context)
        history.add_step(cells.history_text(step, outcome, self._settings))
        history.add_feedback(*report, cells.budget_footer(run))
        if answer := outcome.answer:
            return answer if await review_answer(answer, history, run, state) else None
        if run.due_for_review:
            await review_progress(history, run, state)
        return None

    async def _plan(self) -> None:
        api = join_sections(self._session.sections(), self._settings)
        plan, self._run_state.checklist = await make_plan(self.state, api, self._settings)
        if parts := [text for text in (plan, str(self._run_state.checklist)) if text]:
            self._history.add_plan(PLAN_PREAMBLE, *parts)

    async def _query_model(self) -> ModelReply | None:
        """Ask the model for the next step, or return None if a server outage lost the step.

        An outage is raised instead on the first step, or if it is the second in a row.
        """
        run = self._run_state
        try:
            reply = await self._history.ask(self._settings.sampling.main)
        except UnavailableError as error:
            run.outages += 1
            if run.step == 1 or run.outages > 1:
                raise
            self.state.context.degrade("step_lost", f"Step {run.step} was lost: {error}")
            return None
        run.outages = 0
        if reply.finish == "refused":
            raise RejectedError(f"the model refused: {reply.text or 'no reason'}", "refused")
        return reply

    def _parse_reply(self, reply: ModelReply) -> ParsedStep | None:
        """Parse a reply into a step. A malformed one gives None, and counts as a failure."""
        run = self._run_state
        try:
            step = parse_step(reply.text or reply.reasoning, self._settings.last_heading)
            if self._settings.executor == "react":
                result = f"result_{self._earlier_steps + run.step}"
                code = tool_call_to_code(step.action, self._session.callables, result)
                step = replace(step, code=code)
        except MalformedReplyError as error:
            run.malformed_replies += 1
            problem = f"{error}" + (", and it was cut off" if reply.finish == "length" else "")
            self.state.context.note("malformed", f"Step {run.step} ran nothing: {problem}")
            feedback = cells.malformed_feedback(problem, run)
            self._history.add_feedback(feedback, cells.budget_footer(run))
            return None
        run.malformed_replies = 0
        return step

    async def _force_answer(self, limit: LimitReached) -> ModelReply:
        self.termination = limit.reason
        warning = f"Reached {limit.description}; giving the best answer yet"
        self.state.context.degrade("limit", warning)
        if answer := await force_answer(self.state, self._run_state, self._history.messages):
            return ModelReply(ChatMessage("assistant", (answer,)))
        raise OutOfRoundsError(f"reached {limit.description} without an answer")

    @cached_property
    def _session(self) -> KernelSession:
        """The kernel session, created on first use, when the question's own tools are known."""
        toolbox, memory = self.state.toolbox, self.state.context.memory
        toolbox = toolbox.without(toolbox.inapplicable(memory) & {SpeechTool.name})
        return self._new_session(self._ask_vlm, toolbox)

    async def _ask_vlm(self, role: str, messages: tuple[ChatMessage, ...], context: Context) -> str:
        """Make the model call for a cell's `vlm` function, without the message history."""
        prepared = tuple(prepare_message(each, self._settings.image_long_edge) for each in messages)
        sampling = getattr(self._settings.sampling, role) | context.sampling
        request = ModelRequest(prepared, role=role, sampling=sampling, seed=context.seed)
        async with asyncio.timeout(self._settings.vlm_seconds):
            reply = await self.state.model.complete(request, context)
        return reply.text or reply.reasoning


class BaselineStrategy(DirectStrategy):
    """SpatialClaw's baselines, which answer in one model call with no tools.

    `cot` reasons step by step and boxes its answer. `direct` has no system prompt, only a closing
    instruction.
    """

    def __init__(
        self, state: ConversationState, prompt: str | None, settings: ResolvedCodeSettings
    ) -> None:
        self._settings = settings
        super().__init__(state, prompt)

    def default_prompt(self) -> str:
        return load_prompt(__package__, f"baseline_{self._settings.baseline}")

    async def step(self) -> ModelReply:
        parts = prepare_message(self.state.messages[-1], self._settings.image_long_edge).parts
        prompt = self.prompt
        if self._settings.baseline == "direct":
            prompt, parts = "", (*parts, prompt)
        reply = await self.state.ask_once(prompt, parts, sampling=self._settings.sampling.general)
        answer = extract_boxed_answer(reply.text)
        return replace(reply, message=replace(reply.message, parts=(answer,)))


async def make_plan(
    state: ConversationState, api: str, settings: ResolvedCodeSettings
) -> tuple[str, ReviewChecklist]:
    """Ask the model for a plan and, if reflection is on, a checklist of claims to verify.

    Either is empty if its model call fails, and the work continues without it.
    """
    plan, checklist_text, checklist = "", "", ReviewChecklist()
    checklist_prompt = load_prompt(__package__, "checklist") if settings.reflects else ""

    async def ask(prompt: str, *more: str) -> str:
        earlier = (ChatMessage(m.role, (m.text or "(a picture)",)) for m in state.messages[:-1])
        parts = (f"Question: {state.messages[-1].text}", *state.format_instruction, *more)
        messages = [*earlier, ChatMessage("user", tuple(filter(None, parts)), purpose="question")]
        sampling = settings.sampling.planning
        return (await state.ask(prompt, messages, role="planner", sampling=sampling)).text

    try:
        if settings.plans:
            sections = load_prompt(__package__, "planner"), checklist_prompt, api
            reply = await ask("\n\n".join(filter(None, sections)))
            plan, checklist_text, *_ = [*CHECKLIST_HEADING.split(reply, maxsplit=1), ""]
        if checklist_prompt and not (checklist := ReviewChecklist.parse(checklist_text)).items:
            notes = [f"Plan:\n{plan}"] if plan else []
            if checklist_text.strip():
                notes.append(f"This checklist does not parse, so mend it:\n{checklist_text}")
            checklist = ReviewChecklist.parse(await ask(checklist_prompt, *notes))
    except (RejectedError, UnavailableError) as error:
        missing = "a checklist" if plan or not settings.plans else "a plan"
        state.context.degrade("no_plan", f"Going on without {missing}: {error}")
    return plan.strip(), checklist


async def review_progress(history: MessageHistory, run: RunState, state: ConversationState) -> None:
    """Review the steps so far, and add any concern to the history as a warning."""
    review = await _request_review("the work so far", history, run)
    if review.failed:
        state.context.degrade("no_review", f"Going on, though {review.concern}")
    elif review.concern:
        warning = f"A reviewer warns: {review.concern}"
        state.context.note("concern", warning)
        run.findings.append(warning)
        history.add_feedback(warning)


async def review_answer(
    answer: str, history: MessageHistory, run: RunState, state: ConversationState
) -> bool:
    """Return whether a submitted answer is accepted.

    While attempts remain, an answer in the wrong format or with a reviewer's concern is rejected,
    and the reason is added to the history.
    """
    run.submissions += 1
    try:
        if state.question.format and run.has_attempts_left:
            state.question.format.extract(answer)
    except FormatError as error:
        run.findings.append(f"Submitted, but in the wrong form: {answer}")
        reason, advice = f"{error}.", state.format_instruction
    else:
        if not run.settings.reflects:
            return True
        subject = f"the submitted answer, {one_line(answer)!r}"
        if not (reason := (await _request_review(subject, history, run)).concern):
            return True
        if not run.may_reject:
            state.context.degrade("doubted", f"The answer stands in spite of this: {reason}")
            return True
        run.rejected_answer, advice = answer, ("Check it, then submit again.",)
    state.context.note("answer_rejected", f"The answer was sent back: {reason}")
    history.add_feedback(f"Your answer was not accepted: {reason}", *advice)
    return False


@dataclass(frozen=True)
class ReviewResult:
    """The reviewer's verdict on the code agent's work or answer."""

    concern: str = ""
    """The reviewer's objection, or why the review failed. Empty if there is neither."""
    failed: bool = False


async def _request_review(subject: str, history: MessageHistory, run: RunState) -> ReviewResult:
    """Ask the model to review `subject`, and apply its changes to the checklist.

    The request reuses the loop's prompt and history, so that the server's prefix cache applies.
    """
    request = load_prompt(__package__, "reviewer").replace("{subject}", subject)
    turn = ChatMessage("user", tuple(filter(None, (request, str(run.checklist)))))
    try:
        reply = await history.ask(run.settings.sampling.reflection, turn, role="reviewer")
    except (RejectedError, UnavailableError) as error:
        return ReviewResult(f"the review failed ({error})", failed=True)
    verdict = last_json_object(reply.text, "status")
    if (status := str(verdict.get("status")).lower()) not in ("ok", "concern"):
        return ReviewResult("the review gave no verdict", failed=True)
    run.checklist.apply(verdict.get("checklist_ops"))
    text = " ".join(str(verdict.get(key) or "") for key in ("explanation", "suggestion"))
    concern = one_line(text, MAX_CONCERN_CHARS) or "no reason was given"
    return ReviewResult(concern if status == "concern" else "")


async def force_answer(
    state: ConversationState, run: RunState, history: Sequence[ChatMessage]
) -> str:
    """Produce an answer after a limit was reached, or an empty string if there is none.

    In order of preference: the last rejected submission, one model call on the collected evidence,
    or a multiple-choice option that the model named.
    """
    if run.rejected_answer is not None:
        return run.rejected_answer
    option = _last_mentioned_option(state.question.text, history[-MAX_FORCED_MESSAGES:])
    try:
        return await _answer_from_evidence(state, run) or option
    except (RejectedError, UnavailableError):
        if not option:
            raise
        return option


async def _answer_from_evidence(state: ConversationState, run: RunState) -> str:
    settings = run.settings
    parts = list(prepare_message(state.messages[-1], settings.image_long_edge).parts)
    if run.findings:
        parts.append(TruncatableText("\n\n".join(["What the code found:", *run.findings])))
    parts += run.shown_images[-MAX_FORCED_IMAGES:]
    prompt = load_prompt(__package__, "forced")
    reply = await state.ask_once(prompt, parts, sampling=settings.sampling.general)
    answer = extract_boxed_answer(reply.text)
    return "" if STEP_HEADING.search(answer) or reply.finish == "refused" else answer


def _last_mentioned_option(question: str, messages: Sequence[ChatMessage]) -> str:
    """The last multiple-choice letter that the model named as its answer in prose.

    Its code is ignored, since that may name every option.
    """
    offered = OPTION_PATTERN.findall(question)
    text = "\n".join(STEP_HEADING.split(m.text)[0] for m in messages if m.role == "assistant")
    named = [letter for letter in CHOICE_PATTERN.findall(text) if letter in offered]
    return named[-1] if named else ""
