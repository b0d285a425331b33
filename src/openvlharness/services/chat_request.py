"""Validation of a Chat Completions request, and its conversion to a `Question`."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError
from pydantic_core import PydanticCustomError

from openvlharness.agents.output import JsonFormat
from openvlharness.agents.types import ConversationTurn, Question, QuestionPart
from openvlharness.base.errors import MAX_IMAGES, InputError, MediaError
from openvlharness.base.schemas import format_validation_errors
from openvlharness.base.text import Json, is_web_url
from openvlharness.config.documents import sanitize_mapping
from openvlharness.context import SamplingOptions
from openvlharness.media.image import Image
from openvlharness.media.pixel_cache import PixelCache
from openvlharness.media.sources import is_data_url, load_images, load_images_from_url, load_video
from openvlharness.media.video import Video
from openvlharness.media.video_settings import DEFAULT_KEY_FRAMES
from openvlharness.memory.images import base_name

MAX_MEDIA_URLS = 32  # the body's size bounds inline images, but not downloaded ones
MIN_TOP_P = 1e-6  # has the effect of 0, which vLLM rejects


class _RequestModel(BaseModel):
    """Base class of the request's parts. Unknown fields are ignored, since clients send many."""

    model_config = ConfigDict(frozen=True, allow_inf_nan=False)


def _unwrap_url(value: object) -> object:
    """Clients send a URL bare, or as `{"url": ...}`."""
    return value.get("url") if isinstance(value, dict) else value


class _ImagePart(_RequestModel):
    type: Literal["image_url"]
    source: Annotated[str, BeforeValidator(_unwrap_url)] = Field(alias="image_url")


class _VideoPart(_RequestModel):
    type: Literal["video_url"]
    source: Annotated[str, BeforeValidator(_unwrap_url)] = Field(alias="video_url")


class _FileData(_RequestModel):
    file_data: str
    filename: str | None = None


class _FilePart(_RequestModel):
    type: Literal["file"]
    file: _FileData

    @property
    def source(self) -> str:
        data = self.file.file_data
        return data if is_data_url(data) else f"data:;base64,{data}"


class _TextPart(_RequestModel):
    type: Literal["text"]
    text: str


class _RefusalPart(_RequestModel):
    type: Literal["refusal"]
    text: str = Field(alias="refusal")


_ContentPart = Annotated[
    _TextPart | _RefusalPart | _ImagePart | _VideoPart | _FilePart, Field(discriminator="type")
]


def _coerce_list(value: object) -> object:
    if not isinstance(value, str | list | None):
        raise PydanticCustomError("list_type", "Input should be a string or a list")
    return [value] if isinstance(value, str) else value or []


def _coerce_parts(value: object) -> object:
    return [{"type": "text", "text": value}] if isinstance(value, str) else _coerce_list(value)


class _RequestMessage(_RequestModel):
    role: Literal["system", "developer", "user", "assistant"]
    content: Annotated[tuple[_ContentPart, ...], BeforeValidator(_coerce_parts)] = ()
    refusal: str | None = None


class _NamedSchema(_RequestModel):
    body: Json = Field(alias="schema")


class _ResponseFormat(_RequestModel):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: _NamedSchema | None = None


class _StreamOptions(_RequestModel):
    include_usage: bool | None = None


class ChatCompletionRequest(_RequestModel):
    """The body of an OpenAI Chat Completions request, as far as this server uses it."""

    messages: list[_RequestMessage] = Field(max_length=2 * MAX_IMAGES)
    stream: bool | None = None
    stream_options: _StreamOptions | None = None
    response_format: _ResponseFormat | None = None
    temperature: Annotated[float, Field(ge=0, le=2)] | None = None
    top_p: Annotated[float, Field(ge=0, le=1)] | None = None
    seed: int | None = None
    stop: Annotated[tuple[str, ...], BeforeValidator(_coerce_list)] = ()
    tools: list[Any] | None = None
    # Other values of these are not supported, and are rejected.
    n: Literal[1] | None = None
    logprobs: Literal[False] | None = None
    tool_choice: Literal["auto", "none"] | None = None

    @classmethod
    def parse(cls, body: Json) -> Self:
        try:
            return cls.model_validate(body)
        except ValidationError as error:
            raise InputError(format_validation_errors(error)) from None

    @property
    def sampling(self) -> SamplingOptions:
        """The request's sampling options, except `max_tokens`, which would cut off tool calls."""
        top_p = MIN_TOP_P if self.top_p == 0 else self.top_p
        return SamplingOptions(temperature=self.temperature, top_p=top_p)

    async def to_question(self, cache: PixelCache) -> Question:
        """Load the request's media, and make its last user message a question with a history."""
        answer_format, loader = self._format(), _RemoteMediaLoader(cache)
        system: list[str] = []
        turns: list[ConversationTurn] = []
        for index, message in enumerate(self.messages):
            parts: list[QuestionPart] = [message.refusal] if message.refusal else []
            for number, part in enumerate(message.content):
                where = f"messages.{index}.content.{number}"
                if isinstance(part, _TextPart | _RefusalPart):
                    parts += [part.text] if part.text.strip() else []
                elif message.role != "user":
                    raise InputError(f"{where}: only a user's message may contain an image")
                else:
                    parts += await loader.load(part, where)
            if message.role == "system" or message.role == "developer":
                system += map(str, parts)
            elif turns and turns[-1].role == message.role:  # chat templates need alternating roles
                turns[-1] = ConversationTurn(message.role, (*turns[-1].parts, *parts))
            elif parts:
                turns.append(ConversationTurn(message.role, tuple(parts)))
        if not turns or turns[-1].role != "user":
            raise InputError("messages: the last one must be the user's, with text or an image")
        *earlier, last = turns
        prompt = "\n\n".join(system)
        return Question(last.parts, system=prompt, earlier=tuple(earlier), format=answer_format)

    def _format(self) -> JsonFormat | None:
        if (requested := self.response_format) is None or requested.type == "text":
            return None
        if requested.type == "json_object":
            return JsonFormat({"type": "object"})
        if requested.json_schema is None:
            raise InputError("response_format: json_schema is missing")
        return JsonFormat(sanitize_mapping(requested.json_schema.body, "response_format"))


class _RemoteMediaLoader:
    """Loads a request's images and videos from data URLs or public URLs, never from local files."""

    def __init__(self, cache: PixelCache) -> None:
        self._cache = cache
        self._count = self._links = 0

    async def load(
        self, part: _ImagePart | _VideoPart | _FilePart, where: str
    ) -> Sequence[Image | Video]:
        source, is_video = part.source, isinstance(part, _VideoPart)
        name = base_name(part.file.filename or "") if isinstance(part, _FilePart) else ""
        media: Sequence[Image | Video]
        try:
            self._check_source(source, "video" if is_video else "image")
            if is_video:
                media = [await load_video(source, self._cache, trusted=False)]
            elif is_data_url(source):
                media = await load_images(source, self._cache, name=name)
            else:
                media = await load_images_from_url(source, self._cache)
        except MediaError as error:
            raise MediaError(f"{where}: {error}") from None
        self._count += DEFAULT_KEY_FRAMES if is_video else len(media)
        if self._count > MAX_IMAGES:
            raise InputError(f"a request may have at most {MAX_IMAGES:,} images, pages and frames")
        return media

    def _check_source(self, source: str, kind: str) -> None:
        if is_data_url(source):
            return
        if not is_web_url(source):
            raise MediaError(f"give the {kind} as a data URL, or by a public http(s) address")
        if self._links == MAX_MEDIA_URLS:
            raise MediaError(f"at most {MAX_MEDIA_URLS} images may be links; send data URLs")
        self._links += 1
