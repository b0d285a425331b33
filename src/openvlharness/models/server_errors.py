"""Classifying a model server's errors, and reading the limits that they state."""

from __future__ import annotations

import re
from typing import Any

from openvlharness.base.errors import RejectedError, UnavailableError
from openvlharness.base.http import HttpEndpoint, HttpResponse, TransientError
from openvlharness.base.text import one_line

# Each pattern is matched against the error's type, code, message and details, in lower case.
NO_CREDIT_PATTERN = (
    r"insufficient_quota|credit_balance_exhausted|billing_not_active|_spend_limit_exceeded"
    r"|organization_usage_limit_exceeded|exceeded_current_quota_error|credit balance is too low"
    r"|reached your specified (workspace )?api usage limits|key limit exceeded"
)
DAILY_QUOTA_PATTERN = r"free-models-per-day|perdayperproject"
INVALID_KEY_PATTERN = r"api[ _]key not valid|api_key_invalid|invalid_api_key|pass a valid api key"
UNKNOWN_MODEL_PATTERN = (
    r"model_not_found|not a valid model|invalid model|model .{0,100}(not found|not exist)"
)
MODERATION_PATTERN = r"moderation|flagged|content_policy|content_filter"
TOOLS_UNSUPPORTED_PATTERN = (
    r"enable-auto-tool-choice|tool-call-parser|not support (tools|function call)|support tool use"
    r"|tools param requires|(tools|tool use|function calling) (is|are) not (supported|enabled)"
)
CONTEXT_OVERFLOW_PATTERN = (
    r"context[ _](length|size|window|limit)|maximum (model|input) length|prompt is too long"
    r"|exceeds the maximum number of tokens|exceeded model token limit|payload size exceeds"
    r"|max_model_len|(input|prompt)s?\W{1,2}(tokens?|length).{0,60}(exceed|must be|too long)"
)
CONTEXT_WINDOW_PATTERN = (
    r"(?:maximum (?:context|model) length|context (?:length is|size)|tokens allowed|token limit)"
    r"\D{0,16}(\d+)|(?:max_model_len|limit of|must be)\D{0,20}(\d+)"
    r"|> (\d+) maximum|context limit: \d+ \+ \d+ > (\d+)"
)
IMAGE_LIMIT_PATTERN = (
    r"at most (\d+) image|too many images\D{0,60}(?:\d+\D{1,30})?(?:max\w*|limit)\D{0,30}(\d+)"
    r"|maximum of (\d+) images"
)
ROLE_ORDER_PATTERN = (
    r"roles must alternate|system role not supported|unexpected role '\w+' after role"
    r"|expected last role|must alternate between"
)
OUTPUT_LIMIT_PATTERN = r"max_(\w+_)?tokens|maxoutputtokens|(output|completion) tokens"
LIMIT_WORD_PATTERN = r"exceed|too (many|long|large|big)|max|limit|at most|up to|more than|must be|<"
MIN_TOKEN_LIMIT = 256
# OpenAI sends this as 429 when one request is more than a whole minute's allowance.
OVER_RATE_LIMIT_PATTERN = r"request too large for"
# llama.cpp and Ollama report these as 500, though no retry can help.
PERMANENT_ERROR_PATTERN = (
    r"image input is not supported|failed to parse tool call arguments"
    r"|missing data required for image input|jinja|raise_exception|chat template"
)
RETRY_DELAY_PATTERN = r"retrydelay\W{1,6}(\d+)"  # Gemini sends no Retry-After
STATUS_BY_ERROR_CODE = {"server_error": 500, "rate_limit_exceeded": 429, "slow_down": 429}


def extract_error(body: Any) -> dict[str, Any] | None:
    """Return the error object of a response body, in any of the shapes that servers use."""
    if isinstance(body, list) and body:
        body = body[0]
    if not isinstance(body, dict):
        return None
    error = body.get("error")
    if not error and isinstance(choices := body.get("choices"), list):
        return extract_error(choices)
    if isinstance(error, dict) and error:
        return error
    return {"message": str(error)} if error else None


def classify_error(
    response: HttpResponse, body: Any, endpoint: HttpEndpoint, key_source: str
) -> Exception:
    """Map a failed response to the exception that says whether to retry, shrink or give up.

    `body` is the response's parsed JSON, if any. `key_source` names the setting of the API key.
    """
    error = extract_error(body) or (body if isinstance(body, dict) else {})
    code, status, transient = error.get("code"), response.status, response.is_transient
    if status == 200:  # the error occurred after the headers were sent
        default = STATUS_BY_ERROR_CODE.get(str(code), 400 if code else 500)
        status = code if isinstance(code, int) else default
        transient = HttpResponse(status, response.headers, b"").is_transient
    description = error.get("message") or error.get("detail") or _strip_html(response.body)
    if isinstance(metadata := error.get("metadata"), dict) and metadata.get("raw"):
        description = f"{description}: {metadata['raw']}"  # OpenRouter's own message says nothing
    message = one_line(endpoint.redact(str(description)))
    fields = error.get("type"), code, description, error.get("details") or ""
    text = " ".join(one_line(str(part), 2000) for part in fields).lower()
    url, summary = endpoint.url, f"HTTP {status}: {message}" if message else f"HTTP {status}"

    def matches(pattern: str) -> bool:
        return re.search(pattern, text) is not None

    if status == 402 or matches(NO_CREDIT_PATTERN):
        return UnavailableError(f"the account at {url} has no credit left ({summary})")
    if status == 429 and matches(DAILY_QUOTA_PATTERN):
        return UnavailableError(f"the account at {url} has spent today's quota ({summary})")
    if status == 429 and transient and not matches(OVER_RATE_LIMIT_PATTERN):
        delay = _extract_number(RETRY_DELAY_PATTERN, text)  # the server rounds it down
        return TransientError(summary, throttled=True, wait=None if delay is None else delay + 1)
    if matches(TOOLS_UNSUPPORTED_PATTERN):
        return RejectedError(f"the server does not take tools ({summary})", "tools_refused")
    if matches(ROLE_ORDER_PATTERN):
        return RejectedError(f"the server rejected the order of roles ({summary})", "role_order")
    if matches(IMAGE_LIMIT_PATTERN):
        return RejectedError(summary, "too_many_images", _extract_number(IMAGE_LIMIT_PATTERN, text))
    if status == 413 or matches(CONTEXT_OVERFLOW_PATTERN) or matches(OVER_RATE_LIMIT_PATTERN):
        if not isinstance(window := error.get("n_ctx"), int):
            window = _extract_number(CONTEXT_WINDOW_PATTERN, text)
        return RejectedError(f"the request is too long ({summary})", "too_long", window)
    if status in (400, 403) and matches(MODERATION_PATTERN):
        return RejectedError(f"the provider refused the request ({summary})", "refused")
    if status in (401, 403) or matches(INVALID_KEY_PATTERN):
        problem = "refused the key" if endpoint.key else "needs a key"
        return UnavailableError(f"{url} {problem} ({summary}); set {key_source}")
    if status < 500 and matches(UNKNOWN_MODEL_PATTERN):
        return UnavailableError(f"{url} has no such model ({summary}); check its name")
    if status in (404, 405) or 300 <= status < 400:
        return UnavailableError(f"{url} answered {summary}; check the URL and the model name")
    if transient and not matches(PERMANENT_ERROR_PATTERN):
        return TransientError(summary)
    if status >= 500 and not matches(PERMANENT_ERROR_PATTERN):
        return UnavailableError(f"{url} failed ({summary})")
    return RejectedError(f"the server rejected the request ({summary})")


def stated_limit(error: RejectedError, images: int, output: int, total: int) -> dict[str, int]:
    """Return the profile field and value of the limit that an error states, in any wording.

    A number is a limit if it is below what was sent: `images`, the cap of `output` tokens, or the
    `total` of the prompt and that cap.
    """
    if error.limit:
        return {"context_window" if error.reason == "too_long" else "max_images": error.limit}
    text = re.sub(r"http \d+|(?<=\d),(?=\d{3})", "", str(error).lower())
    if error.reason in ("refused", "tools_refused") or not re.search(LIMIT_WORD_PATTERN, text):
        return {}
    numbers = [
        int(n) for n in re.findall(r"(?<![\w.\[-])(?<!\d )\d{1,9}(?![\w-]|\.\d| [km]b)", text)
    ]
    if "token" not in text and re.search(r"\bimages\b|image\(s\)|\b(one|1) image\b", text):
        counts = [n for n in numbers if 0 < n < images] or [1] * (
            "one image" in text and images > 1
        )
        return {"max_images": max(counts)} if counts else {}
    is_output = re.search(OUTPUT_LIMIT_PATTERN, text) and error.reason != "too_long"
    sizes = [n for n in numbers if MIN_TOKEN_LIMIT <= n < (output if is_output else total)]
    if is_output:
        return {"max_tokens": max(sizes)} if sizes else {}
    # With several numbers, any may be the size of the request and not the limit.
    is_window = len(sizes) == 1 and sizes != [output] and re.search("token|context", text)
    return {"context_window": sizes[0]} if is_window and "per min" not in text else {}


def _extract_number(pattern: str, text: str) -> int | None:
    match = re.search(pattern, text)
    return int(next(filter(None, match.groups()))[:12]) if match else None


def _strip_html(body: bytes) -> str:
    return re.sub(r"<[^<>]*>", " ", body[:2000].decode(errors="replace"))
