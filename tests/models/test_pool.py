import asyncio
import json
import subprocess
import sys
import threading
from collections import Counter
from contextlib import ExitStack
from dataclasses import replace

import pytest

from openvlharness import build_agent
from openvlharness.base.errors import ConfigError, RejectedError, UnavailableError
from openvlharness.base.http import HttpClient, HttpEndpoint
from openvlharness.cli.main import run
from openvlharness.config.load import ConfigOverrides, load_config
from openvlharness.context import Context
from openvlharness.models.pool import (
    DiscoverySource,
    EndpointPool,
    edit_discovery_file,
    read_discovered_servers,
)
from openvlharness.models.served import ServedModel
from openvlharness.models.types import ChatMessage, ModelProfile, ModelRequest
from openvlharness.trajectory.events import NoteRecorded, events_of_type
from tests.support import fake_vllm
from tests.support.http import HANG_UP, Http, closed_port, serve_http
from tests.support.providers import Provider

QUICK = {
    "INITIAL_COOLDOWN_SECONDS": 600,
    "MAX_COOLDOWN_SECONDS": 600,
    "INITIAL_BACKOFF_SECONDS": 0.002,
    "MAX_BACKOFF_SECONDS": 0.02,
    "RELOAD_INTERVAL_SECONDS": 0,
}


@pytest.fixture
async def pooled_model(monkeypatch):
    http = HttpClient(initial_backoff=0.002)

    def build(source, retries=2, **timings):
        for name, seconds in (QUICK | timings).items():
            monkeypatch.setattr(f"openvlharness.models.pool.{name}", seconds)
        source = source if isinstance(source, DiscoverySource) else [f"{url}/v1" for url in source]
        endpoint = HttpEndpoint("pool", "secret-key", retries=0)
        pool = EndpointPool(http, replace(endpoint, retries=retries), source)
        model = ServedModel(http, endpoint, ModelProfile(model_id="m"), pool=pool)

        async def ask(context=None):
            request = ModelRequest((ChatMessage("user", ("Who?",)),))
            return (await model.complete(request, context or Context())).text

        return ask

    yield build
    await http.close()


def register_server(file, url, name="m"):
    with edit_discovery_file(file, name) as entries:
        entries[url] = {"ip": "127.0.0.1", "port": url.rpartition(":")[2]}


async def test_round_robin_with_session_affinity(provider, pooled_model):
    ask = pooled_model([provider(name).url for name in "abc"])
    questions = [Context() for _ in range(6)]
    first = [await ask(question) for question in questions]
    assert Counter(first) == {"a": 2, "b": 2, "c": 2}
    assert [await ask(question.child("member")) for question in questions[::-1]] == first[::-1]


async def test_a_busy_server_gets_no_new_question_and_an_overloaded_one_loses_its_own(
    provider, pooled_model
):
    arrived, release = threading.Semaphore(0), threading.Event()

    def slow(_):
        arrived.release()
        release.wait(60)
        return "slow"

    ask = pooled_model([provider("slow", slow).url, provider("quick").url])
    (question,) = [q for q in (Context(), Context()) if await ask(q) == "slow"]
    held = []
    try:
        for _ in range(3):
            held.append(asyncio.create_task(ask(question)))
            assert await asyncio.to_thread(arrived.acquire, timeout=60)
            assert [await ask(), await ask()] == ["quick", "quick"]
        assert await ask(question) == "quick"
    finally:
        release.set()
    assert await asyncio.gather(*held) == ["slow"] * 3


async def test_a_server_that_is_killed_midway_costs_no_answer(provider, pooled_model):
    command = [sys.executable, "-P", fake_vllm.__file__, "serve", "m", "--port", "0", "--hang"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as doomed:
        try:
            url = await asyncio.to_thread(doomed.stdout.readline)
            ask = pooled_model([url.strip(), provider("survivor").url], retries=0)
            questions = [Context() for _ in range(8)]
            answers = asyncio.gather(*map(ask, questions))
            assert await asyncio.to_thread(doomed.stdout.readline) == "asked\n"
        finally:
            doomed.kill()
    assert await answers == ["survivor"] * 8
    notes = [
        note for question in questions for note in events_of_type(question.trajectory, NoteRecorded)
    ]
    assert notes
    assert all(url.strip() in note.text and not note.degraded for note in notes)
    later = Context()
    assert (await ask(later), len(later.trajectory)) == ("survivor", 0)


@pytest.mark.parametrize("failure", [HANG_UP, Http(500), Http(404), Http(429), Http(200, b"{")])
async def test_a_failing_server_is_marked_unhealthy(provider, pooled_model, failure):
    flaky = provider(failure, "back")
    ask = pooled_model([flaky.url, provider("steady").url])
    assert [await ask() for _ in range(6)] == ["steady"] * 6
    assert len(flaky.requests) == 1


async def test_an_unhealthy_server_is_probed_and_comes_back(provider, pooled_model):
    loading, healthy = threading.Event(), Provider(["back"])
    with serve_http(lambda got: Http(503) if loading.is_set() else healthy(got)) as url:
        loading.set()
        ask = pooled_model([url, provider("steady").url], MAX_COOLDOWN_SECONDS=0)
        assert [await ask() for _ in range(3)] == ["steady"] * 3
        loading.clear()
        async with asyncio.timeout(60):
            while await ask() != "back":
                pass


async def test_permanent_errors_are_raised_at_once(provider, pooled_model, tmp_path):
    servers = [provider("x", model="other", may_refuse=True) for _ in range(2)]
    for server in servers:
        register_server(tmp_path / "serve.json", server.url)
    with pytest.raises(UnavailableError, match="has no such model"):
        await pooled_model(DiscoverySource(tmp_path / "serve.json", "m", 3600))()
    assert [len(server.refusals) for server in servers] == [1, 1]
    with pytest.raises(UnavailableError, match="no server of mm; did you mean 'm'"):
        await pooled_model(DiscoverySource(tmp_path / "serve.json", "mm", 3600))()
    with pytest.raises(UnavailableError, match=r"gone\.json: no such file"):
        await pooled_model(DiscoverySource(tmp_path / "gone.json", "m"))()
    with (
        closed_port() as one,
        closed_port() as two,
        pytest.raises(UnavailableError, match=f"2 servers: cannot reach {one}.*{two}"),
    ):
        await pooled_model([one, two], retries=10**6)()


async def test_a_bad_request_goes_to_one_server_only(provider, pooled_model):
    servers = [provider(Http(400, {"error": {"message": "no"}})) for _ in range(2)]
    with pytest.raises(RejectedError):
        await pooled_model([server.url for server in servers])()
    assert sum(len(server.requests) for server in servers) == 1


async def test_a_request_that_always_fails_does_not_wait_for_servers(
    provider, pooled_model, tmp_path
):
    server = provider(Http(500, {"error": {"message": "bad secret-key"}}))
    register_server(tmp_path / "serve.json", server.url)
    with pytest.raises(UnavailableError, match=r"HTTP 500: bad <REDACTED>"):
        await pooled_model(DiscoverySource(tmp_path / "serve.json", "m", 3600), retries=2)()
    assert len(server.requests) == 3


async def test_servers_are_waited_for_and_followed_through_a_rollover(
    provider, pooled_model, tmp_path
):
    file, question = tmp_path / "serve.json", Context()
    ask = pooled_model(DiscoverySource(file, "m", 3600), retries=0)

    async def waiting():
        waits = asyncio.Event()
        question.trajectory.follow(lambda event: "trying again" in str(event.body) and waits.set())
        waits.clear()
        answer = asyncio.create_task(ask(question))
        await asyncio.wait_for(waits.wait(), 60)
        return answer

    with ExitStack() as first:
        answer = await waiting()
        register_server(file, first.enter_context(serve_http(Provider(["first"]))))
        assert await answer == "first"
        for damaged in ("", '{"m": {', "{}"):
            file.write_text(damaged)
            assert [await ask(), await ask()] == ["first"] * 2
    answer = await waiting()
    register_server(file, provider("second").url)
    assert await answer == "second"


async def test_waiting_for_a_server_spends_no_retry(provider, pooled_model, tmp_path):
    file, question, waits = tmp_path / "serve.json", Context(), asyncio.Semaphore(0)
    question.trajectory.follow(lambda _: waits.release())
    answer = asyncio.create_task(
        pooled_model(DiscoverySource(file, "m", 3600), retries=1)(question)
    )
    for _ in range(3):
        await waits.acquire()
    register_server(file, provider(Http(503, {"error": {"message": "warming up"}}), "warm").url)
    assert await answer == "warm"


def test_malformed_entries_are_skipped_and_unknown_keys_are_kept(tmp_path):
    entries = [
        {"ip": "10.0.0.2", "port": "30001", "slurm_job_id": "7"},
        {"ip": "::1", "port": 80},
        {"ip": "a/b?", "port": 80},
        {"ip": "node"},
        {"ip": "node", "port": "70000"},
        None,
    ]
    (file := tmp_path / "serve.json").write_text(json.dumps({"m": dict(enumerate(entries))}))
    with edit_discovery_file(file, "expected"):
        pass
    assert read_discovered_servers(file) == {
        "m": ["http://10.0.0.2:30001/v1", "http://[::1]:80/v1"],
        "expected": [],
    }
    assert json.loads(file.read_text())["m"]["0"] == entries[0]


def test_servers_that_start_together_all_get_listed(tmp_path):
    urls = [f"http://127.0.0.1:{port}" for port in range(1, 9)]
    threads = [
        threading.Thread(target=register_server, args=(tmp_path / "s.json", u)) for u in urls
    ]
    for step in (threading.Thread.start, threading.Thread.join):
        for thread in threads:
            step(thread)
    assert read_discovered_servers(tmp_path / "s.json") == {"m": [f"{url}/v1" for url in urls]}


@pytest.mark.parametrize("by_file", [False, True])
def test_the_base_url_takes_a_list_or_a_file(provider, runtime, tmp_path, by_file):
    with closed_port() as dead:
        urls = [provider("a").url, dead, provider("b").url]
        for url in urls:
            register_server(tmp_path / "serve.json", url)
        where = str(tmp_path / "serve.json") if by_file else ", ".join(urls)
        agent = build_agent(model="m", base_url=where, strategy="direct", runtime=runtime)
        assert sorted(agent.ask("Who?").text for _ in range(4)) == ["a", "a", "b", "b"]


def test_the_doctor_names_a_dead_server(provider, capsys):
    with closed_port() as dead:
        options = ["--model", "m", "--base-url", f"{provider('red').url},{dead}"]
        assert run(["doctor", *options, "--strategy", "direct"]) == 0
    said = " ".join(capsys.readouterr().out.split())
    assert f"1 of 2 cannot be used: cannot reach {dead}" in said


@pytest.mark.parametrize(
    ("entry", "base_url", "keeps_key"),
    [
        ({"base": ["http://a.invalid", "http://b.invalid"]}, "http://b.invalid:1", True),
        ({"base": "http://a.invalid"}, "http://a.invalid,http://c.invalid", False),
        ({"base": "http://a.invalid"}, "serve.json", False),
        ({"discovery": "serve.json"}, "http://a.invalid", False),
        ({"discovery": {"file": "serve.json"}}, "serve.json", True),
        ({"discovery": "serve.json"}, "other.json", False),
    ],
)
def test_a_files_key_stays_with_the_files_servers(entry, base_url, keeps_key):
    data = {"services": {"models": {"main": {"name": "m", "key": "k", **entry}}}}
    model = load_config(data, ConfigOverrides(base_url=base_url)).services.models["main"]
    assert (model.key == "k", model.base or model.discovery.file) == (keeps_key, base_url)


@pytest.mark.parametrize(
    ("entry", "said"),
    [
        ({"base": "http://a.invalid", "discovery": "s.json"}, "not both"),
        ({"base": "http://a.invalid,b.invalid"}, "expected an address"),
        ({"base": []}, "expected an address"),
        ({"base": "http://a.invalid/responses,http://b.invalid/chat/completions"}, "protocols"),
    ],
)
def test_wrong_settings_are_explained(entry, said):
    with pytest.raises(ConfigError, match=said):
        load_config({"services": {"models": {"main": {"name": "m", **entry}}}})
