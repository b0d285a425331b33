"""CORS for chat clients that run in a browser."""

import pytest
from aiohttp import web

from openvlharness.services.access import ListenAddress
from openvlharness.services.chat_api import create_chat_app
from tests.support.browser import chromium
from tests.support.routers import send_request, serve_app

CALL = """async ([url, key, stream]) => {
    const headers = {"Authorization": `Bearer ${key}`, "Content-Type": "application/json",
                     "X-Stainless-Lang": "js"};
    const body = JSON.stringify({model: "m", stream, messages: [{role: "user", content: "Hi"}]});
    const reply = await fetch(`${url}/v1/chat/completions`, {method: "POST", headers, body});
    return [reply.status, await reply.text()];
}"""


@pytest.fixture
def api(runtime, provider, agent_for):
    agent = agent_for(provider("<answer>Hello</answer>"))
    return lambda address: serve_app(runtime, create_chat_app(agent, agent.new_context, 1), address)


def test_a_page_reads_answers_streams_and_errors(runtime, api):
    async def blank(_):
        return web.Response(text="<!doctype html>", content_type="text/html")

    (site := web.Application()).router.add_get("/", blank)
    with (
        serve_app(runtime, site) as origin,
        api(ListenAddress()) as plain,
        api(ListenAddress(token="sesame")) as keyed,
        chromium() as browser,
        browser.new_page() as page,
    ):
        page.goto(origin)
        for call in ([plain, "any", False], [plain, "any", True], [keyed, "sesame", True]):
            status, text = page.evaluate(CALL, call)
            assert (status, "Hello" in text) == (200, True)
        status, text = page.evaluate(CALL, [keyed, "wrong", False])
        assert (status, "invalid_api_key" in text) == (401, True)


@pytest.mark.parametrize(("token", "status"), [("", 403), ("sesame", 200)])
def test_a_page_from_elsewhere_needs_a_server_with_a_token(api, token, status):
    headers = {"Origin": "https://chat.example", "Authorization": "Bearer sesame"}
    with api(ListenAddress(token=token)) as url:
        reply = send_request(url, "/v1/models", None, headers)
    allowed = reply.headers["Access-Control-Allow-Origin"]
    assert (reply.status, allowed) == (status, "https://chat.example" if token else None)
