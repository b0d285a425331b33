"""Raw token traces, with a byte-level tokenizer in place of the real one."""

import base64
import json

import pytest
from huggingface_hub import constants
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from openvlharness import build_agent, load_agent_config
from openvlharness.api import generation
from tests.support.evaluations import PICTURE, row_number_in, write_doubling_dataset
from tests.support.http import Http

SEEN = "<|vision_start|><|image_pad|><|image_pad|><|vision_end|>"
PROMPT = (
    "<|im_start|>system\nLook.<|im_end|>\n"
    "<|im_start|>user\n{}Twice?<|im_end|>\n"
    "<|im_start|>assistant\n"
)


@pytest.fixture
def encode(tmp_path, monkeypatch):
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({letter: id for id, letter in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    names = "im_start im_end vision_start vision_end image_pad".split()
    tokenizer.add_special_tokens([f"<|{name}|>" for name in names])
    folder = (
        tmp_path
        / "hub/models--Qwen--Qwen3-VL-8B-Instruct/snapshots"
        / generation.TRACE_TOKENIZER_REVISION
    )
    folder.mkdir(parents=True)
    tokenizer.save(str(folder / "tokenizer.json"))
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    yield lambda text: tokenizer.encode(text).ids
    generation.load_trace_tokenizer.cache_clear()


def token_model(prompts, encode):
    def reply(body):
        assert body["return_token_ids"] is True
        message = {"role": "assistant", "content": "<answer>0</answer>"}
        choice = {"message": message, "token_ids": encode(message["content"])}
        return Http(200, {"choices": [choice], "prompt_token_ids": prompts[row_number_in(body)]})

    return reply


def test_each_row_has_its_trace_or_the_reason_why_not(provider, run_eval, encode, tmp_path):
    prompts = [encode(PROMPT.format(SEEN)), encode(PROMPT.format("")), None, [10**6], encode("Hi")]
    data = write_doubling_dataset(tmp_path / "rows.jsonl", 5, image=PICTURE)
    flags = "--model", "qwen3-vl-8b-instruct", "--save-raw-trace", "--json"
    ran = run_eval(provider(token_model(prompts, encode)), data, *flags)
    traces = ran.folder / "raw_traces"
    _, user, assistant = json.loads((traces / "r0.json").read_text())["messages"]
    assert user["content"] == [
        {"type": "image", "image": "images/r0_0.png"},
        {"type": "text", "text": "Twice?"},
    ]
    assert assistant["content"] == [{"type": "text", "text": "<answer>0</answer>"}]
    assert (traces / "images/r0_0.png").read_bytes().startswith(b"\x89PNG")
    summary = json.loads((traces / "_summary.json").read_text())
    codes = "image_alignment missing_token_ids tokenizer_mismatch invalid_chatml".split()
    assert [failure["code"] for failure in summary["failure_details"]] == codes
    assert (summary["total_records"], ran.summary["failures"]) == (5, {})


def test_generate_returns_the_trace(provider, encode, runtime):
    server = provider(token_model([encode(PROMPT.format(SEEN))], encode))
    config = {"services": {"models": {"m": {"alias": "qwen3-vl-8b-instruct", "base": server.url}}}}
    agent = build_agent(load_agent_config(config, save_raw_trace=True), tools=[], runtime=runtime)
    result = agent.generate([f"data:image/png;base64,{PICTURE}", "twice 0"], task_id=7)
    (image,) = result["extra_records"]["trajectory"]["raw_trace"]["images"]
    assert image["filename"] == "7_0.png"
    assert base64.b64decode(image["bytes_b64"]).startswith(b"\x89PNG")
