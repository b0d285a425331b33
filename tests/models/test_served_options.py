"""vLLM's extra decoding options reach the servers that know them, and no others."""

import pytest

from openvlharness.builders.models import ConfiguredModels
from openvlharness.config.load import load_config
from openvlharness.context import Context, SamplingOptions
from openvlharness.models.types import ChatMessage, ModelRequest
from tests.support.http import Http

EXTRAS = SamplingOptions(min_p=0.05, enable_thinking=False)


def complete(runtime, server, context, **entry):
    config = load_config({"services": {"models": {"main": {"base": server.url, **entry}}}})
    request = ModelRequest((ChatMessage("user", ("Why?",)),))
    return runtime.run(ConfiguredModels(config, runtime).get().complete(request, context))


def test_configured_options_go_on_the_wire_as_vllm_reads_them(provider, agent_for):
    server = provider("<answer>x</answer>")
    agent_for(server, entry={"min_p": 0.05, "enable_thinking": False}).ask("Why?")
    body = server.requests[0]
    assert (body["min_p"], body["chat_template_kwargs"]) == (0.05, {"enable_thinking": False})
    assert "enable_thinking" not in body


@pytest.mark.parametrize("family", ["gpt", "claude", "gemini", "kimi", "ollama", "openrouter"])
def test_a_hosted_family_is_never_sent_template_arguments(provider, runtime, family):
    server = provider("x")
    complete(runtime, server, Context(sampling=EXTRAS), name="m", profile={"family": family})
    assert not {"chat_template_kwargs", "enable_thinking"} & server.requests[0].keys()
    assert ("min_p" in server.requests[0]) == (family == "openrouter")


def test_an_unknown_server_that_refuses_a_solvers_options_is_asked_without(provider, runtime):
    server = provider("x", kind="openai", may_refuse=True)
    assert complete(runtime, server, Context(sampling=EXTRAS), name="m").text == "x"
    assert not {"chat_template_kwargs", "min_p"} & server.requests[0].keys()


def test_a_refused_option_that_the_user_configured_is_an_error(provider, agent_for):
    server = provider("x", kind="openai", may_refuse=True)
    answer = agent_for(server, entry={"min_p": 0.05}).ask("Why?")
    assert (answer.status, "min_p" in answer.error) == ("rejected", True)


def test_token_ids_are_kept_on_the_reply(provider, runtime):
    choice = {"message": {"content": "x"}, "token_ids": [7]}
    server = provider(Http(200, {"choices": [choice], "prompt_token_ids": [1, 2]}), "y")
    entry = {"alias": "qwen3-vl-8b-instruct", "return_token_ids": True}
    assert complete(runtime, server, Context(), **entry).token_ids == ((1, 2), (7,))
    assert complete(runtime, server, Context(), **entry).token_ids is None
