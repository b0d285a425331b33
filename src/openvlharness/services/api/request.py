"""A Chat Completions request, and the question that it asks."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError
from pydantic_core import PydanticCustomError

from openvlharness.agents.question import Question, QuestionPart, Turn
from openvlharness.agents.typed import JsonFormat
from openvlharness.base.errors import InputError, MediaError
from openvlharness.base.limits import MAX_IMAGES
from openvlharness.base.schemas import validation_problems
from openvlharness.base.text import Json, is_web_url
from openvlharness.config.documents import plain_copy
from openvlharness.context import Sampling
from openvlharness.media.image import Image
from openvlharness.media.pixels import PixelCache
from openvlharness.media.sources import is_data_url, load, load_url, load_video
from openvlharness.media.video.clip import Video, VideoSettings

MAX_LINKS = 32  # the body's size bounds inline pictures, but not downloaded ones
LEAST_TOP_P = 1e-6  # it leaves one token, as 0 does, which vLLM refuses


class _Wire(BaseModel):
    """Clients send many fields that mean nothing here, so unknown ones pass."""

    model_config = ConfigDict(frozen=True, allow_inf_nan=False)


class _Link(_Wire):
    url: str


class _File(_Wire):
    file_data: str


def _link(value: object) -> object:
    return {"url": value} if isinstance(value, str) else value


class _ImagePart(_Wire):
    type: Literal["image_url"]
    image_url: Annotated[_Link, BeforeValidator(_link)]

    @property
    def source(self) -> str:
        return self.image_url.url


class _VideoPart(_Wire):
    type: Literal["video_url"]
    video_url: Annotated[_Link, BeforeValidator(_link)]

    @property
    def source(self) -> str:
        return self.video_url.url


class _FilePart(_Wire):
    type: Literal["file"]
    file: _File

    @property
    def source(self) -> str:
        data = self.file.file_data
        return data if is_data_url(data) else f"data:;base64,{data}"


class _TextPart(_Wire):
    type: Literal["text"]
    text: str


class _RefusalPart(_Wire):
    type: Literal["refusal"]
    text: str = Field(alias="refusal")


_Part = Annotated[
    _TextPart | _RefusalPart | _ImagePart | _VideoPart | _FilePart, Field(discriminator="type")
]


def _listed(value: object) -> object:
    if not isinstance(value, str | list | None):
        raise PydanticCustomError("list_type", "Input should be a string or a list")
    return [value] if isinstance(value, str) else value or []


def _parts(content: object) -> object:
    return _listed([{"type": "text", "text": content}] if isinstance(content, str) else content)


class _Message(_Wire):
    role: Literal["system", "developer", "user", "assistant"]
    content: Annotated[tuple[_Part, ...], BeforeValidator(_parts)] = ()
    refusal: str | None = None


class _NamedSchema(_Wire):
    body: Json = Field(alias="schema")


class _ResponseFormat(_Wire):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: _NamedSchema | None = None


class _StreamOptions(_Wire):
    include_usage: bool | None = None


class ChatRequest(_Wire):
    messages: list[_Message] = Field(max_length=2 * MAX_IMAGES)
    stream: bool | None = None
    stream_options: _StreamOptions | None = None
    response_format: _ResponseFormat | None = None
    temperature: Annotated[float, Field(ge=0, le=2)] | None = None
    top_p: Annotated[float, Field(ge=0, le=1)] | None = None
    seed: int | None = None
    stop: Annotated[tuple[str, ...], BeforeValidator(_listed)] = ()
    tools: list[Any] | None = None
    # A reply could not honour any other value of these.
    n: Literal[1] | None = None
    logprobs: Literal[False] | None = None
    tool_choice: Literal["auto", "none"] | None = None

    @classmethod
    def read(cls, body: Json) -> Self:
        try:
            return cls.model_validate(body)
        except ValidationError as error:
            raise InputError(validation_problems(error)) from None

    @property
    def sampling(self) -> Sampling:
        """Without `max_tokens`: a cap that suits the short answer would cut off the tool calls."""
        top_p = LEAST_TOP_P if self.top_p == 0 else self.top_p
        return Sampling(temperature=self.temperature, top_p=top_p)

    async def question(self, cache: PixelCache) -> Question:
        """The user's last turn, with the turns before it as its history."""
        answer_format, pictures = self._format(), _Pictures(cache)
        system: list[str] = []
        turns: list[Turn] = []
        for index, message in enumerate(self.messages):
            parts: list[QuestionPart] = [message.refusal] if message.refusal else []
            for number, part in enumerate(message.content):
                where = f"messages.{index}.content.{number}"
                if isinstance(part, _TextPart | _RefusalPart):
                    parts += [part.text] if part.text.strip() else []
                elif message.role != "user":
                    raise InputError(f"{where}: only a user's message may hold a picture")
                else:
                    parts += await pictures.read(part.source, where, isinstance(part, _VideoPart))
            if message.role == "system" or message.role == "developer":
                system += map(str, parts)
            elif turns and turns[-1].role == message.role:  # chat templates want them to alternate
                turns[-1] = Turn(message.role, (*turns[-1].parts, *parts))
            elif parts:
                turns.append(Turn(message.role, tuple(parts)))
        if not turns or turns[-1].role != "user":
            raise InputError("messages: the last one must be the user's, with text or a picture")
        return Question(
            turns[-1].parts,
            system="\n\n".join(system),
            earlier=tuple(turns[:-1]),
            format=answer_format,
        )

    def _format(self) -> JsonFormat | None:
        if (wanted := self.response_format) is None or wanted.type == "text":
            return None
        if wanted.type == "json_object":
            return JsonFormat({"type": "object"})
        if wanted.json_schema is None:
            raise InputError("response_format: json_schema is missing")
        return JsonFormat(plain_copy(wanted.json_schema.body, "response_format"))


class _Pictures:
    """A remote caller names no local file and no private address."""

    def __init__(self, cache: PixelCache) -> None:
        self._cache = cache
        self._count = self._links = 0

    async def read(self, source: str, where: str, is_video: bool) -> Sequence[Image | Video]:
        media: Sequence[Image | Video]
        try:
            self._admit(source, "video" if is_video else "picture")
            if is_video:
                media = [await load_video(source, self._cache, trusted=False)]
            elif is_data_url(source):
                media = await load(source, self._cache)
            else:
                media = await load_url(source, self._cache)
        except MediaError as error:
            raise MediaError(f"{where}: {error}") from None
        self._count += VideoSettings.key_frames if is_video else len(media)
        if self._count > MAX_IMAGES:
            raise InputError(f"a request may have at most {MAX_IMAGES:,} images, pages and frames")
        return media

    def _admit(self, source: str, kind: str) -> None:
        if is_data_url(source):
            return
        if not is_web_url(source):
            raise MediaError(f"give the {kind} as a data URL, or by a public http(s) address")
        if self._links == MAX_LINKS:
            raise MediaError(f"at most {MAX_LINKS} pictures may be links; send data URLs")
        self._links += 1
