"""Scripted model servers that reject what the real providers are documented or known to reject."""

import base64
import io
import json
import re
import threading
from dataclasses import dataclass, field

from PIL import ExifTags, Image

from openvlharness.evaluation.judge import CHECK_PROMPT
from tests.support.http import Http
from tests.support.openai_types import find_type_mismatch, request_type
from tests.support.streams import stream_completion


@dataclass
class ScriptedReply:
    """A scripted reply. A call is (name, arguments); text arguments are sent as they are."""

    text: str | None = None
    calls: tuple = ()
    reasoning: str = ""
    finish: str | None = None


def call_reply(name, **arguments):
    """Return a scripted reply that calls the tool `name`."""
    return ScriptedReply(calls=[(name, arguments)])


def zoom_reply(*coords, **arguments):
    """Return a scripted reply that calls the zoom tool, by default on the image's centre."""
    return call_reply("Zoom_In_Tool", coords=list(coords or (250, 250, 750, 750)), **arguments)


class Refusal(Exception):
    def __init__(self, message, status=400, code=None):
        self.http = Http(status, {"error": {"message": message, "type": "invalid", "code": code}})


def require(condition, message, status=400, code=None):
    if not condition:
        raise Refusal(message, status, code)


def image_urls(body):
    return re.findall(r'"(data:image/[^"]*)"', json.dumps(body))


def request_images(body):
    return [Image.open(io.BytesIO(base64.b64decode(u.partition(",")[2]))) for u in image_urls(body)]


def text_of(body):
    """Return the text of a request body, without its images."""
    said = json.dumps(body.get("messages") or body.get("input"), ensure_ascii=False)
    return re.sub(r'"data:image/[^"]*"', '""', said).replace("\\n", "\n").replace('\\"', '"')


@dataclass
class Provider:
    """A scripted model server that replies from `script`, whose last entry repeats.

    An entry is text, a `ScriptedReply`, an `Http`, or a function from the request body to one of
    those. `refusals` lists the requests that the server rejected.
    """

    script: list
    kind: str = "vllm"  # or openai, gemini, moonshot, ollama
    model: str | None = None
    key: str | None = None
    max_images: int = 999
    window: int | None = None
    chars_per_token: float = 4
    takes_tools: bool = True
    tokenizes: bool = False
    before_delta: object = None
    """Called with each delta of a streamed reply before it is sent, so that it can hold it back."""
    url: str = ""
    checks: list = field(default_factory=list)
    requests: list = field(default_factory=list)
    refusals: list = field(default_factory=list)
    received: list = field(default_factory=list)
    _signed: dict = field(default_factory=dict)
    _lock: threading.Lock = field(default_factory=threading.Lock)

    def __call__(self, received):
        self.received.append(received)
        if received.method != "POST":
            return Http(404, {"detail": "Not Found"})
        body, route = json.loads(received.body), received.path.rpartition("/")[2]
        if received.path == "/tokenize" and self.tokenizes:
            return Http(200, {"count": int(len(body["prompt"]) / self.chars_per_token)})
        if not re.fullmatch(r"/v1(beta/openai)?/(chat/completions|responses)", received.path):
            return Http(404, {"detail": "Not Found"})
        try:
            self._check(received, body, route)
        except Refusal as refusal:
            self.refusals.append(refusal.http.body["error"]["message"])
            return Http(400, [refusal.http.body]) if self.kind == "gemini" else refusal.http
        if CHECK_PROMPT in text_of(body):  # the judge's check is no part of a script
            self.checks.append(body)
            return Http(
                200,
                (self._response if route == "responses" else self._completion)(
                    ScriptedReply("OK"), 0
                ),
            )
        with self._lock:
            turn = len(self.requests)
            self.requests.append(body)
        step = self.script[min(turn, len(self.script) - 1)]
        step = step(body) if callable(step) else step
        if isinstance(step, Http):
            return step
        render = self._response if route == "responses" else self._completion
        reply = render(ScriptedReply(step) if isinstance(step, str) else step, turn)
        if body.get("stream") and route != "responses":
            events = stream_completion(reply, self.kind, self.before_delta)
            return Http(200, events, {"Content-Type": "text/event-stream"})
        return Http(200, reply)

    def _check(self, received, body, route):
        if self.key:
            sent = received.headers.get("Authorization", "")
            require(sent == f"Bearer {self.key}", f"Incorrect API key provided: {sent[7:]}", 401)
        unknown = f"The model `{body['model']}` does not exist."
        require(self.model in (None, body["model"]), unknown, 404)
        if self.kind == "openai":
            require(not (problem := find_type_mismatch(body, request_type(route))), problem)
        flags = (
            '"auto" tool choice requires --enable-auto-tool-choice and --tool-call-parser to be set'
        )
        require(self.takes_tools or not body.get("tools"), flags)
        require("tool_choice" not in body or body.get("tools"), "tool_choice needs tools")
        require(body.get("tools") != [], "[] is too short - 'tools'")
        (self._check_responses if route == "responses" else self._check_chat)(body)
        self._check_size(body)

    def _check_size(self, body):
        pictures = request_images(body)
        cap = f"At most {self.max_images} image(s) may be provided in one prompt."
        require(len(pictures) <= self.max_images, cap)
        tokens = len(text_of(body) + json.dumps(body.get("tools", ""))) / self.chars_per_token
        for url, picture in zip(image_urls(body), pictures, strict=True):
            picture.load()
            require(url.startswith(f"data:{Image.MIME[picture.format]};"), "media type mismatch")
            require(picture.getexif().get(ExifTags.Base.Orientation, 1) == 1, "orientation tag")
            ratio = max(picture.size) / min(picture.size)
            require(ratio <= 200, "absolute aspect ratio must be smaller than 200")
            tokens += max(64, picture.width * picture.height / 32**2)
        output = body.get("max_tokens") or body.get("max_output_tokens") or 0
        require(
            self.window is None or tokens + output <= self.window,
            f"This model's maximum context length is {self.window} tokens. However, you requested "
            f"{output} output tokens and your prompt contains at least {tokens:.0f} input tokens",
        )

    def _check_chat(self, body):
        if self.kind == "openai":
            use = "Unsupported parameter: 'max_tokens'. Use 'max_completion_tokens' instead."
            require("max_tokens" not in body, use)
            both = body.get("tools") and "reasoning_effort" in body
            require(not both, "Function tools with reasoning_effort are not supported")
        require(self.kind != "ollama" or "tool_choice" not in body, "tool_choice is unsupported")
        awaited = []
        for index, message in enumerate(body["messages"]):
            require(message["role"] != "system" or index == 0, "System message must come first")
            if message["role"] == "tool":
                require(message["tool_call_id"] in awaited, "a tool message must answer a call")
                awaited.remove(message["tool_call_id"])
            else:
                require(not awaited, "tool_calls must be followed by tool messages")
            only_user = "Image URLs are only allowed for messages with role 'user'"
            require(message["role"] == "user" or not image_urls(message), only_user)
            require(message["content"] or message.get("tool_calls"), "a message must not be empty")
            for made in message.get("tool_calls", ()):
                self._check_call(made["function"], made["id"], awaited)
                signature = made.get("extra_content", {}).get("google", {}).get("thought_signature")
                signed = signature in (f"sig_{made['id']}", "skip_thought_signature_validator")
                require(
                    self.kind != "gemini" or signed, "Function call is missing a thought_signature"
                )
                reasoned = message.get("reasoning_content")
                require(self.kind != "moonshot" or reasoned, "reasoning_content is missing")
        require(not awaited, "a call has no result")

    def _check_call(self, function, call_id, awaited):
        require(re.fullmatch(r"[\w-]{1,64}", function["name"], re.ASCII), "invalid function name")
        require(call_id not in awaited, "duplicate call id")
        awaited.append(call_id)
        try:
            require(isinstance(json.loads(function["arguments"]), dict), "arguments: not an object")
        except (ValueError, TypeError):
            raise Refusal("Failed to parse tool call arguments as JSON") from None

    def _check_responses(self, body):
        require(body.get("store") is False, "this server keeps no state")
        require(
            all(t.get("strict") is False for t in body.get("tools", ())), "schema is not strict"
        )
        awaited, items = [], body["input"]
        for before, item, after in zip([{}, *items], items, [*items[1:], {}], strict=False):
            if item.get("type") == "reasoning":
                persisted = "Items are not persisted when `store` is set to false"
                require(item.get("encrypted_content") == f"enc_{item['id']}", persisted, 404)
                following = "was provided without its required following item"
                require(self._signed.get(after.get("id")) == item["id"], following)
            elif item.get("id") in self._signed:
                alone = "was provided without its required 'reasoning' item"
                require(before.get("id") == self._signed[item["id"]], alone)
            if item.get("type") == "function_call":
                self._check_call(item, item["call_id"], awaited)
            elif item.get("type") == "function_call_output":
                require(item["call_id"] in awaited, "No tool call found for function call output")
                awaited.remove(item["call_id"])
        require(not awaited, "No tool output found for function call")

    def _completion(self, say, turn):
        message = {"role": "assistant", "content": say.text, "refusal": None, "annotations": []}
        if say.reasoning:
            message["reasoning_content" if self.kind == "moonshot" else "reasoning"] = say.reasoning
        message["tool_calls"] = [
            {"id": call_id, "type": "function", "function": function}
            | ({"extra_content": {"google": {"thought_signature": f"sig_{call_id}"}}}
               if self.kind == "gemini" else {})
            for call_id, function in _functions(say, turn)
        ]  # fmt: skip
        finish = say.finish or ("tool_calls" if say.calls else "stop")
        usage = {"prompt_tokens": 100, "completion_tokens": 10, "total_tokens": 110}
        usage["prompt_tokens_details"] = {"cached_tokens": 40}
        return {
            "choices": [{"index": 0, "finish_reason": finish, "message": message}],
            "usage": usage,
        }

    def _response(self, say, turn):
        output = []
        if say.text:
            output.append(
                {
                    "type": "message",
                    "id": f"msg_{turn}",
                    "role": "assistant",
                    "status": "completed",
                    "phase": "commentary" if say.calls else "final_answer",
                    "content": [{"type": "output_text", "text": say.text, "annotations": []}],
                }
            )
        output += [
            {"type": "function_call", "id": f"fc_{call_id}", "call_id": call_id, **function}
            for call_id, function in _functions(say, turn)
        ]
        if output:
            self._signed[output[0]["id"]] = f"rs_{turn}"
        summary = [{"type": "summary_text", "text": say.reasoning}] if say.reasoning else []
        thought = {"type": "reasoning", "id": f"rs_{turn}", "summary": summary}
        usage = {"input_tokens": 100, "output_tokens": 10, "total_tokens": 110}
        return {
            "status": "incomplete" if say.finish else "completed",
            "error": None,
            "incomplete_details": {"reason": "max_output_tokens"} if say.finish else None,
            "output": [{**thought, "encrypted_content": f"enc_rs_{turn}"}, *output],
            "usage": {**usage, "output_tokens_details": {"reasoning_tokens": 4}},
        }


def _functions(say, turn):
    for index, (name, arguments) in enumerate(say.calls):
        text = arguments if isinstance(arguments, str) else json.dumps(arguments)
        yield f"call_{turn}_{index}", {"name": name, "arguments": text}
