"""Turning a model's last reply into a validated answer: answer tags, JSON schemas and repair."""

from __future__ import annotations

import json
import re
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from decimal import Decimal
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

import pydantic
from pydantic.json_schema import GenerateJsonSchema
from pydantic_core.core_schema import DecimalSchema

from openvlharness.agents.attribution import attribute
from openvlharness.agents.field_values import (
    FieldByFieldOutput,
    FieldReader,
    fill_free_object,
    is_free_object,
)
from openvlharness.agents.instructions import with_rules
from openvlharness.agents.schema_coercion import (
    AmbiguousDateError,
    SchemaCoercer,
    ValueContext,
    is_blank,
    is_schema_echo,
    json_children,
    with_floats,
)
from openvlharness.agents.strategy import REPAIR_ROLE, ConversationState, DirectStrategy, Strategy
from openvlharness.agents.types import (
    Answer,
    AnswerFormat,
    FormatError,
    Question,
    artefact_is_answer,
)
from openvlharness.base.errors import InputError, UnavailableError
from openvlharness.base.files import load_prompt
from openvlharness.base.parsing import strip_fence, strip_reasoning
from openvlharness.base.schemas import (
    SchemaChecker,
    check_schema,
    format_validation_errors,
    resolve_ref,
    schema_type,
)
from openvlharness.base.text import Json, json_spans, one_line, to_json
from openvlharness.context import Context
from openvlharness.media.video import Video
from openvlharness.models.types import ChatMessage, ModelReply
from openvlharness.trajectory.events import (
    AnswerDerived,
    QuestionAnswered,
    QuestionAsked,
    events_of_type,
)

if TYPE_CHECKING:
    from openvlharness.agents.extraction import DocumentExtraction

TAG_FLAGS = re.DOTALL | re.IGNORECASE
ANSWER_TAG = re.compile(r"<answer>((?>(?:(?!</?answer>).)*))(</answer>|\Z)", TAG_FLAGS)
SCHEMA_KEYWORDS = frozenset(
    "type properties required items enum const $ref anyOf oneOf allOf prefixItems "
    "additionalProperties patternProperties".split()
)
CITATION = re.compile(r"\[\d+\]")

TIMEOUT_MESSAGE = "the model gave no answer within the time cap"
NO_ANSWER_MESSAGE = "the model gave no answer"
FORMAT_ERROR_MESSAGE = "the answer's form is wrong"
NO_ARTIFACT_MESSAGE = "the question's tools finished with nothing to hand in"
CUT_OFF_MESSAGE = "the reply was cut off at max_tokens"
CUT_OFF_ADVICE = "raise services.models.NAME.max_tokens in a configuration, or the server's window"


class QuestionStart(NamedTuple):
    """The position in the trajectory, and the time, at which work on a question began."""

    context: Context
    first_event: int
    time: float

    @classmethod
    def now(cls, context: Context) -> QuestionStart:
        return cls(context, len(context.trajectory), time.monotonic())


def finalize(
    answer: Answer,
    question: Question,
    start: QuestionStart,
    solver_name: str,
    termination: str | None = None,
) -> Answer:
    """Record the end of a question, and return its answer with its basis, duration and events.

    The text of a typed answer is replaced by its value as canonical JSON. `solver_name` is the
    strategy or topology that answered, and `termination` is why the strategy stopped.
    """
    context, json_value = start.context, None
    if answer.status == "answered" and isinstance(question.format, JsonFormat):
        json_value = question.format.as_json(answer.value)
        answer = replace(answer, text=to_json(json_value).decode())
    events = context.trajectory.since(start.first_event, context.member)
    answer = attribute(answer, json_value, question, events, context)
    seconds = time.monotonic() - start.time
    last_event = context.record(
        QuestionAnswered(
            status=answer.status,
            text=answer.text,
            seconds=seconds,
            strategy=solver_name,
            value=json_value if answer.text else None,
            error=answer.error,
            termination=termination,
            basis=answer.basis,
            sources=answer.sources,
            explanation=answer.explanation,
            fields=dict(answer.fields),
        )
    )
    trajectory = context.trajectory
    return replace(answer, seconds=seconds, trajectory=trajectory, events=(*events, last_event))


@dataclass(frozen=True)
class AnswerBuilder:
    """Turns the end of a conversation into an `Answer`: parses, validates and repairs the reply."""

    state: ConversationState
    repair: bool
    """Whether a reply in the wrong format gets one retry."""
    answer_part: Callable[[str], str]
    """Selects the part of a reply that the answer format parses."""

    async def from_reply(self, reply: ModelReply) -> Answer:
        """Build the answer from a strategy's final reply."""
        text = self._answer_text(reply)
        if reply.finish == "refused":
            return Answer("rejected", error=f"the model refused: {text or 'no reason'}")
        if answer := await self._from_artefact(text):
            return answer
        if not text:
            is_cut_off = reply.finish == "length"
            cause = f"{CUT_OFF_MESSAGE}; {CUT_OFF_ADVICE}" if is_cut_off else NO_ANSWER_MESSAGE
            return Answer("no_answer", error=cause)
        if reply.finish == "length":
            self.state.context.degrade("cut_off", CUT_OFF_MESSAGE.capitalize())
        if (answer_format := self.state.question.format) is None:
            return Answer("answered", text)
        text = self.answer_part(text)
        try:
            return Answer("answered", text, self._parse(answer_format, text))
        except FormatError as error:
            if not self.repair:
                return _wrong_format(text, error)
            text = self.answer_part(await self._request_repair(reply, error))
        try:
            return Answer("answered", text, self._parse(answer_format, text))
        except FormatError as error:
            return _wrong_format(text, error)

    async def from_finished_workspace(self) -> Answer | None:
        """Build the answer if the question's own tools say that the task is finished."""
        if not (self.state.workspace and self.state.workspace.finished):
            return None
        return await self._from_artefact() or Answer("no_answer", error=NO_ARTIFACT_MESSAGE)

    async def at_limit(self, error: Exception) -> Answer:
        """Build the answer after a time or round limit, when only an artefact can still count."""
        cause = TIMEOUT_MESSAGE if isinstance(error, TimeoutError) else str(error)
        return await self._from_artefact() or Answer("limit", error=cause)

    async def from_field_questions(self, strategy: Strategy) -> Answer | None:
        """Build a typed answer from one plain question per field, if the model cannot write JSON.

        Returns None if the question is not typed, or the model can answer it in one reply.
        """
        state, question = self.state, self.state.question
        writes_json = state.profile.writes_json or state.profile.calls_tools  # a call is JSON
        if writes_json or not isinstance(json_format := question.format, JsonFormat):
            return None
        ask = partial(self._ask_field, strategy)
        unread: list[str] = []
        if is_free_object(json_format.schema):
            if not (data := await fill_free_object(question.text, state.system, ask)):
                return Answer("no_answer", error=NO_ANSWER_MESSAGE)
        else:
            fields = FieldByFieldOutput(json_format.schema)
            extraction = await self._start_extraction(strategy, json_format)
            known = await extraction.fill() if extraction else {}
            data, unread = await fields.fill(question.text, ask, known), fields.unread
        try:
            if unread and is_blank(data):
                raise FormatError(unread[0])
            value = json_format.validate(data)
        except FormatError as error:
            return _wrong_format(to_json(with_floats(data)).decode(), "; ".join(unread) or error)
        for problem in unread:
            state.context.degrade("field_unread", f"A field was left empty: {problem}")
        return Answer("answered", value=value)

    async def verify(self, answer: Answer, strategy: Strategy) -> Answer:
        """Check a model's answer against its evidence, and a typed one against its document."""
        state, json_format = self.state, self.state.question.format
        has_evidence = strategy.keeps_history and len(state.context.memory.values)
        if answer.status == "answered" and has_evidence and not state.paper_prompts:
            from openvlharness.agents.answer_check import check_answer  # it has many imports

            # A team member's own question also has what the others said.
            outside_team = (event for event in state.context.trajectory if not event.member)
            asked = events_of_type(outside_team, QuestionAsked)
            question = asked[-1].text if asked else state.question.text
            if derived := await check_answer(state, question, answer.text):
                state.context.record(AnswerDerived(derived))
        if answer.status == "answered" and isinstance(json_format, JsonFormat):
            try:
                if extraction := await self._start_extraction(strategy, json_format):
                    await extraction.verify(json_format.as_json(answer.value))
            except UnavailableError as error:
                self.state.context.degrade("fields_unverified", f"No field was checked: {error}")
        return answer

    async def _start_extraction(
        self, strategy: Strategy, json_format: JsonFormat
    ) -> DocumentExtraction | None:
        if isinstance(strategy, DirectStrategy) or not self.state.media:
            return None
        from openvlharness.agents.extraction import DocumentExtraction  # it has many imports

        return await DocumentExtraction.start(self.state, json_format.schema)

    async def _ask_field(self, strategy: Strategy, text: str, path: str) -> str:
        """Answer `text` about the question's media, temporarily in place of the question.

        If code derives the answer, that is recorded for the field at `path`.
        """
        state = self.state
        first_event = len(state.context.trajectory)
        question, message = state.question, state.messages[-1]
        state.question = Question((*(p for p in question.parts if isinstance(p, Video)), text))
        state.messages[-1] = replace(message, parts=(*message.image_parts, text))
        try:
            while (reply := await strategy.step()) is None:
                pass
            events = state.context.trajectory.since(first_event, state.context.member)
            for derived in events_of_type(events, AnswerDerived)[-1:] if path else ():
                found = derived.answer
                if any(f'"{source.quote}"' in found.text for source in found.sources):
                    return ""  # a passage that may hold the value is no value
                state.context.record(replace(derived, field=path))
            return self._answer_text(reply)
        finally:
            state.question, state.messages[-1] = question, message

    async def _from_artefact(self, text: str = "") -> Answer | None:
        """Build the answer from the toolkit's artefact, if that is the answer and there is one."""
        question = self.state.question
        if not (artefact_is_answer(question) and (artefact := await self.state.artefact())):
            return None
        try:
            value = question.format.extract(artefact) if question.format else None
        except FormatError as error:
            return _wrong_format(artefact, error)
        return Answer("answered", text or artefact, value)

    async def _request_repair(self, reply: ModelReply, error: FormatError) -> str:
        """Ask the model to restate its answer in the right format.

        The reply already has the facts, so the images and tool results are not sent again.
        """
        state = self.state
        state.context.note("repair", f"Asked for the answer again: {error}")
        if isinstance(error, AmbiguousDateError):
            state.context.degrade("ambiguous_date", f"The model was left to choose: {error}")
        feedback = f"That answer cannot be used: {error}."
        messages = [
            ChatMessage("user", (state.messages[-1].text or "(a picture)",), purpose="question"),
            ChatMessage("assistant", (reply.text,)),
            ChatMessage("user", (feedback, *state.format_instruction)),
        ]
        schema = state.response_schema
        prompt = (
            with_rules("", [], ["json"]) if schema else load_prompt(__package__, "paper_direct")
        )
        reply = await state.ask(prompt, messages, role=REPAIR_ROLE, json_schema=schema)
        return self._answer_text(reply)

    def _answer_text(self, reply: ModelReply) -> str:
        if reply.message.calls:  # text that goes with a call, such as "Let me look", is no answer
            return extract_tagged_answer(reply.text) or ""
        text = extract_prediction(reply.text, self.state.question.format)
        is_fragment = self.state.profile.brief and ". " not in text
        return text.removesuffix(".") if is_fragment else text  # "2." is meant as "2"

    def _parse(self, answer_format: AnswerFormat, text: str) -> Any:
        # A model that calls tools but writes no JSON may state a single value in a sentence.
        if isinstance(answer_format, JsonFormat) and not self.state.profile.writes_json:
            return answer_format.extract_plain(text, self.state.question.text)
        return answer_format.extract(text)


def _wrong_format(text: str, cause: object) -> Answer:
    return Answer("no_answer", text, error=f"{FORMAT_ERROR_MESSAGE}: {cause}")


def extract_tagged_answer(reply: str) -> str | None:
    """Return the content of a reply's first `<answer>` tag, whether or not the tag is closed.

    A tag inside the model's reasoning counts only if the reply is nothing but reasoning.
    """
    if visible := strip_reasoning(reply):
        answers = [answer for answer, _ in ANSWER_TAG.findall(visible)]
    else:
        answers = [answer for answer, closed in ANSWER_TAG.findall(reply) if closed][::-1]
    return next(filter(None, map(str.strip, answers)), None)


def extract_prediction(reply: str, answer_format: AnswerFormat | None = None) -> str:
    """Return a reply's `<answer>` tag, or else the whole reply without its reasoning.

    An `answer_format` may choose another part of the reply.
    """
    if answer_format and (chosen := answer_format.prediction(reply)) is not None:
        return chosen
    untagged = re.sub(r"</?answer>", "", strip_reasoning(reply), flags=TAG_FLAGS).strip()
    return extract_tagged_answer(reply) or untagged


def extract_tag(reply: str, tag: str) -> str | None:
    """Return the content of an XML-style tag in a reply. An unclosed tag ends at `<answer>`."""
    match = re.search(f"<{tag}>(.*?)(?:</{tag}>|<answer>|\\Z)", reply, TAG_FLAGS)
    return match[1].strip() if match else None


class _SchemaGenerator(GenerateJsonSchema):
    """A JSON Schema generator that gives the string form of a `Decimal` the format `decimal`."""

    def decimal_schema(self, schema: DecimalSchema) -> Json:
        generated = super().decimal_schema(schema)
        for variant in generated.get("anyOf", [generated]):
            if variant.get("type") == "string":
                variant["format"] = "decimal"
        return generated


class JsonFormat(AnswerFormat):
    """The answer format of structured output: JSON that fits a JSON Schema or a pydantic type."""

    instruction = ""

    def __init__(self, output: Any) -> None:
        self._adapter: pydantic.TypeAdapter[Any] | None = None
        if isinstance(output, Mapping):
            self.schema = _validate_schema(dict(output))
        else:
            try:
                self._adapter = pydantic.TypeAdapter(output)
                self.schema = self._adapter.json_schema(schema_generator=_SchemaGenerator)
            except (pydantic.PydanticUserError, NameError, SyntaxError, TypeError):
                raise InputError(
                    f"output={one_line(repr(output), 80)} is neither a type that pydantic can "
                    "validate nor a JSON Schema"
                ) from None
        self._checker = SchemaChecker(self.schema)
        aliases = _field_aliases(self._adapter.core_schema) if self._adapter else {}
        self._coercer = SchemaCoercer(self._checker, aliases, for_pydantic=bool(self._adapter))
        schema = json.dumps(self.schema, ensure_ascii=False, separators=(",", ":"))
        self.instruction = f"The final answer must be JSON, and valid under this schema:\n{schema}"

    def extract(self, text: str) -> Any:
        candidates = _json_candidates(text)
        problems: list[FormatError] = []
        for candidate in candidates:
            if problems and is_blank(candidate):
                continue  # a stray {} is not the answer that the broken one was meant to be
            try:
                return self.validate(candidate)
            except FormatError as error:
                problems.append(error)
        try:
            if not any(is_schema_echo(candidate, self.schema) for candidate in candidates):
                return self.validate(text)
        except AmbiguousDateError:
            raise
        except FormatError:
            pass
        raise problems[0] if problems else FormatError("it is not valid JSON")

    def extract_plain(self, text: str, question: str) -> Any:
        """Parse a JSON answer, or else a single value that is stated in a sentence."""
        try:
            return self.extract(text)
        except FormatError:
            variants = self._checker.variants(self.schema)
            if any(schema_type(variant) in ("object", "array") for variant in variants):
                raise
        reader = FieldReader(self._checker, question, ValueContext(convert=True, date_order=None))
        optional = any(schema_type(variant) == "null" for variant in variants)
        return self.validate(reader.value(text, variants, optional=optional))

    def validate(self, data: Any) -> Any:
        """Validate parsed JSON and return the typed value, coercing values only if necessary."""
        try:
            try:
                return self._validate_exact(self._coercer.conform(data, convert=False))
            except FormatError:
                return self._validate_exact(self._coercer.conform(data, convert=True))
        except RecursionError:
            raise FormatError("it is nested too deeply") from None

    def _validate_exact(self, data: Any) -> Any:
        if self._adapter is None:
            if problems := self._checker.problems(data):
                raise FormatError(problems)
            return data
        try:
            return self._adapter.validate_json(to_json(data))
        except pydantic.ValidationError as error:
            raise FormatError(format_validation_errors(error)) from None

    def as_json(self, value: Any) -> Any:
        if self._adapter is None:
            return value
        return self._adapter.dump_python(value, mode="json", by_alias=True)

    def same(self, a: Any, b: Any) -> bool:
        return bool(a == b)


def _validate_schema(schema: Json) -> Json:
    """Check a user's JSON Schema, and return it without any `response_format` wrapper."""
    if not SCHEMA_KEYWORDS & schema.keys():
        if isinstance(inner := schema.get("schema") or schema.get("json_schema"), dict):
            return _validate_schema(inner)
        raise InputError(
            "this schema would accept anything; write it like "
            '{"type": "object", "properties": {"count": {"type": "integer"}}}'
        )
    try:
        json.dumps(schema, allow_nan=False)
        check_schema(schema)
        _check_references(schema, schema)
        SchemaChecker(schema).problems(None)  # finds references that only lead to each other
    except (TypeError, RecursionError, ValueError) as error:
        cause = error if isinstance(error, InputError) else "this is not a valid JSON Schema"
        raise InputError(str(cause)) from None
    return schema


def _check_references(part: object, root: Json) -> None:
    ref = part.get("$ref") if isinstance(part, dict) else None
    if isinstance(ref, str) and resolve_ref(ref, root) is None:
        raise InputError(f"the schema's $ref '{ref}' is not within it; copy that part in")
    for child in json_children(part):
        _check_references(child, root)


def _json_candidates(text: str) -> list[Any]:
    """Parse a reply as JSON, or else return the JSON values inside it, the last one first."""
    bare = strip_fence(text).strip("`")
    try:
        return [json.loads(bare, parse_float=Decimal)]
    except (ValueError, ArithmeticError, RecursionError):
        try:
            spans = list(json_spans(text, parse_float=Decimal))[::-1]
        except ArithmeticError:
            return []
        # A {} in the remarks after a fenced answer does not replace it.
        fenced = any(text[end:].lstrip().startswith("```") for _, end, _ in spans)
        values = [v for start, _, v in spans if v or not fenced or start < text.rfind("```")]
        return sorted(values, key=lambda value: bool(CITATION.fullmatch(str(value))))


def _field_aliases(core_schema: object) -> dict[str, set[str]]:
    """Map the name of each aliased field of a pydantic type to the JSON keys that it accepts."""
    aliases: dict[str, set[str]] = {}
    pending = [core_schema]
    while pending:
        part = pending.pop()
        if isinstance(part, list | tuple):
            pending += part
        elif isinstance(part, dict):
            pending += [child for key, child in part.items() if key not in ("metadata", "default")]
            for name, field in part.items():
                if isinstance(field, dict) and (alias := field.get("validation_alias")):
                    paths = [[alias]] if isinstance(alias, str) else alias
                    paths = paths if isinstance(paths[0], list) else [paths]
                    aliases.setdefault(name, set()).update(path[0] for path in paths)
    return aliases
