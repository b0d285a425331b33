"""Validation of URLs and keys in the configuration, and readable validation errors."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator
from typing import Annotated, Any, TypeVar, get_args, get_origin
from urllib.parse import urlsplit

from pydantic import AfterValidator, BaseModel, BeforeValidator, Field, ValidationError

from openvlharness.base.errors import ConfigError
from openvlharness.base.text import Json, did_you_mean, one_line

KEY_VARIABLE = "MODEL_API_KEY"
SERVE_JSON_VARIABLE = "SERVE_JSON"  # names the list of model servers that may get the key
SERVER_KEY_VARIABLES = ("VLLM_API_KEY", "LLAMA_API_KEY")  # vLLM's and llama.cpp's
TOKEN_VARIABLE = "OVL_SERVER_TOKEN"
MAX_ERRORS_LISTED = 3

M = TypeVar("M", bound=BaseModel)


def normalize_server_url(url: str) -> str:
    """Check that `url` is a plain HTTP(S) URL, and strip its trailing slash.

    A password, query or fragment is rejected, because URLs appear in logs and manifests.
    """
    url = url.strip().rstrip("/")
    try:
        parts = urlsplit(url)
        valid = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
        (parts.hostname or "").encode("idna")
    except ValueError:
        valid = False
    if not valid or re.search(r"\s", url):
        raise ValueError("expected an address such as http://127.0.0.1:8000")
    if "@" in parts.netloc or "?" in url or "#" in url:
        raise ValueError("the address may hold no password, query or fragment")
    return url


def normalize_server_urls(urls: object) -> object:
    """Normalize a list or comma-separated string of URLs to one comma-separated string."""
    if isinstance(urls, list | tuple):
        urls = ",".join(map(str, urls))
    if not isinstance(urls, str):
        return urls
    listed = [url for url in urls.split(",") if url.strip()] or [""]
    return ",".join(dict.fromkeys(map(normalize_server_url, listed)))


def is_discovery_file(base_url: str) -> bool:
    """Whether a `--base-url` value is the path of a `serve.json` server list and not a URL."""
    return "://" not in base_url and base_url.lower().endswith(".json")


def normalize_worker_url(url: str) -> str:
    """Normalize the URL of a worker or router, which must not end in one of its routes."""
    url = normalize_server_url(url)
    if route := re.search(r"/(v1(/.*)?|execute|health|tools|llm-schema)$", urlsplit(url).path):
        raise ValueError(f"give the server's address without {route[0]}")
    return url


def split_model_url(url: str) -> tuple[str, str | None]:
    """Split a model server's URL into the API base and the protocol that its route implies.

    The protocol is None unless `url` is a full endpoint. `/v1` is added if there is no version.
    """
    for route, adapter in (("/chat/completions", "chat_completions"), ("/responses", "responses")):
        if url.endswith(route):
            return url.removesuffix(route), adapter
    # A version may be followed by more, as in Gemini's /v1beta/openai.
    return (url if re.search(r"/v\d", urlsplit(url).path) else f"{url}/v1"), None


ServerUrl = Annotated[str, AfterValidator(normalize_server_url)]
ServerUrls = Annotated[str, BeforeValidator(normalize_server_urls)]
WorkerUrl = Annotated[str, AfterValidator(normalize_worker_url)]
Device = Annotated[str, Field(pattern=r"^(auto|cpu|mps|cuda(:\d+)?)$")]


def validate_as(kind: type[M], data: object, path: str = "") -> M:
    """Validate `data` as the pydantic model `kind`, or raise a one-line `ConfigError`.

    The error names each bad key by its dotted path, prefixed with `path`.
    """
    try:
        return kind.model_validate(data)
    except ValidationError as error:
        problems: dict[str, str] = {}
        # A misspelt key also shows up as a missing one, so it goes first.
        for problem in sorted(error.errors(), key=lambda p: p["type"] != "extra_forbidden"):
            keys = [str(key) for key in problem["loc"] if "[" not in str(key)]  # union labels
            # In "{key:secret}", which lacks a space, the value has become part of the key.
            where = re.sub(r"[:=].*", ":…", ".".join(filter(None, (path, *keys))))
            problems.setdefault(one_line(where, 150), _describe_error(kind, problem))
        listed = [f"{where}: {what}" for where, what in problems.items()][:MAX_ERRORS_LISTED]
        if len(problems) > len(listed):
            listed.append(f"and {len(problems) - len(listed)} more")
        raise ConfigError(" | ".join(listed)) from None


def _describe_error(kind: type[BaseModel], problem: Any) -> str:
    """Reword one pydantic error for users. A value is quoted only if it cannot be a secret."""
    match problem["type"]:
        case "extra_forbidden":
            *parents, key = problem["loc"]
            return f"unknown key; {did_you_mean(str(key), _keys_at(kind, parents))}"
        case "literal_error" | "enum":
            choices = re.findall(r"'([^']*)'", problem["ctx"]["expected"])
            given = one_line(str(problem["input"]), 60)
            return f"'{given}' is not valid here; {did_you_mean(given, choices)}"
        case "missing":
            return "this key is required"
        case "model_type" | "dict_type":
            return "expected keys with values"
        case "tuple_type" | "list_type":
            return "expected a list"
        case _:
            return re.sub(r"^(Value error, |Input )", "", str(problem["msg"]))


def _keys_at(kind: type[BaseModel], path: list[str | int]) -> list[str]:
    """The valid keys of the section at `path`, for suggesting the nearest one."""
    for key in path:
        if field := kind.model_fields.get(str(key)):  # else an index, or a name of the user's
            kind = next(_models_in(field.annotation), kind)
    return list(kind.model_fields)


def _models_in(annotation: object) -> Iterator[type[BaseModel]]:
    """The pydantic model classes inside a type annotation."""
    if get_origin(annotation):
        for argument in get_args(annotation):
            yield from _models_in(argument)
    elif isinstance(annotation, type) and issubclass(annotation, BaseModel):
        yield annotation


def check_format_version(data: Json, supported: int) -> None:
    """Reject a file whose `format_version` is newer than this release can read."""
    if isinstance(version := data.get("format_version"), int) and version > supported:
        raise ConfigError(f"format_version {version} needs a newer openvlharness")


def validate_key(key: str, source: str) -> str:
    """Strip an API key, and reject one that an HTTP header cannot hold.

    `source` names the variable or setting that held it, for the error.
    """
    key = key.strip()
    if not (key.isascii() and key.isprintable()):
        raise ConfigError(f"the key in {source} holds characters that no key has; copy it again")
    return key


def server_token(configured: str | None, setting: str) -> str:
    """The bearer token for a router or worker: the configured one, else OVL_SERVER_TOKEN."""
    if configured is None:
        return validate_key(os.environ.get(TOKEN_VARIABLE, ""), TOKEN_VARIABLE)
    return validate_key(configured, setting)
