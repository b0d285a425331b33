from urllib.parse import unquote

import pytest
from PIL import Image

from openvlharness import __version__
from openvlharness.backends.web.types import IMAGE_PLACEHOLDER, as_url
from openvlharness.memory import WorkingMemory
from tests.support.http import HANG_UP, Http, closed_port
from tests.support.images import BLUE, GREEN, file_bytes, is_near_colour
from tests.support.providers import call_reply, request_images, text_of
from tests.support.web import SERPER_KEY, SERPER_ROUTES, Searxng, Wiki

ORGANIC = {
    "organic": [
        {"title": f"Bridge {n}", "link": f"https://example.org/{n}", "snippet": f"Built in 193{n}."}
        for n in range(1, 6)
    ]
}
REPLAY = {"cache": {"mode": "replay"}}
PLACE = {"title": "Tarn Inn", "address": "1 Quay", "rating": 4.5, "ratingCount": 12, "cid": "77"}


def search_call(query="tarn bridge", search_type=None):
    return call_reply("Text_Search_Tool", query=query, search_type=search_type)


@pytest.mark.parametrize(
    ("kind", "reply", "expected"),
    [
        (
            "search",
            {
                "knowledgeGraph": {"title": "Tarn", "attributes": {"Length": "80 m"}},
                "answerBox": {"answer": "1931"},
                "topStories": [{"title": "Reopened", "link": "https://example.org/s"}],
                **ORGANIC,
            },
            ["1. Tarn\n   Length: 80 m", "Answer: 1931", "3. Reopened", "4. Bridge 1"],
        ),
        ("images", {"images": [{"title": "T", "imageWidth": 8, "imageHeight": 6}]}, ["8×6"]),
        ("news", {"news": [{"title": "T", "source": "Post", "date": "today"}]}, ["Post", "today"]),
        ("scholar", {"organic": [{"title": "Arches", "year": 1999}]}, ["Year: 1999"]),
        ("maps", {"places": [{**PLACE, "type": "Inn"}]}, ["Inn", "4.5 (12 ratings)", "url_1"]),
        ("places", {"places": [{**PLACE, "latitude": 0, "longitude": 2.5}]}, ["0, 2.5"]),
        ("shopping", {"shopping": [{"title": "Model", "price": "$9"}]}, ["Price: $9"]),
        (
            "patents",
            {"organic": [{"title": "Truss", "thumbnailUrl": "https://example.org/t"}]},
            ["Image: [tool_generated_image_1]"],
        ),
    ],
)
def test_each_type_of_search(run_tool_calls, serper, kind, reply, expected):
    server = serper(reply)
    run = run_tool_calls(search_call(search_type=kind), serper_text_search=server.settings)
    assert server.requests == [(kind, {"q": "tarn bridge", "num": 10})]
    assert run.text.startswith(f"[Search Results — Type: {kind}]")
    assert [words for words in expected if words not in run.text] == []
    assert run.degraded == []


@pytest.mark.parametrize("kind", SERPER_ROUTES)
def test_missing_and_mistyped_fields(run_tool_calls, serper, kind):
    odd = {
        "title": f"Kept \ud83d{IMAGE_PLACEHOLDER}",
        "link": 5,
        "imageUrl": "data:image/png;base64,A",
    }
    items = [None, "text", {}, {"title": None, "snippet": ["a"], "rating": {}}, odd]
    lists = dict.fromkeys(["organic", "images", "news", "places", "shopping"], items)
    server = serper({**lists, "knowledgeGraph": "none", "answerBox": [], "topStories": None})
    run = run_tool_calls(search_call(search_type=kind), serper_text_search=server.settings)
    assert run.text.split("\n\n")[1:] == ["1. Kept ?"]


@pytest.mark.parametrize("reply", [{"credits": 1}, {"organic": []}, {"organic": None}])
def test_empty_results_are_cached_and_not_summarised(run_tool_calls, serper, reply):
    server = serper(reply)
    for config in ({}, REPLAY):
        run = run_tool_calls(
            search_call(), replies=["unused"], config=config, serper_text_search=server.settings
        )
        assert "NO RELEVANT RESULTS" in run.text
        assert (run.degraded, run.auxiliary.requests, len(server.requests)) == ([], [], 1)


def test_a_replay_that_misses_names_the_backend_that_it_looked_for(run_tool_calls, serper):
    server = serper(ORGANIC)
    run_tool_calls(search_call(), serper_text_search=server.settings)
    keyless = {**REPLAY, "capabilities": {"tools": {"text_search": {}}}}
    run = run_tool_calls(
        search_call(), config=keyless, wikipedia={"base_url": server.settings["base_url"]}
    )
    (note,) = run.answer.degradations
    assert "looked up for wikipedia, so name the backend if another recorded it" in note.text


def test_the_summary_keeps_the_best_and_renumbers_them(run_tool_calls, serper):
    reply = (
        '<think>{"kept_indices": [1]}</think>```json\n{"kept_indices": [4, "2", 4, 99, 1, 3],'
        '"summary": "It dates from 1934 [webpage_url_7], says https://made.up/x.",'
        '"suggested_queries": ["tarn architect"]}\n```'
    )
    run = run_tool_calls(
        search_call(), replies=[reply], serper_text_search=serper(ORGANIC).settings
    )
    assert run.text.split("\n\n")[1:] == [
        "1. Bridge 4\n   Source: example.org/4 [webpage_url_1]\n   Built in 1934.",
        "2. Bridge 2\n   Source: example.org/2 [webpage_url_2]\n   Built in 1932.",
        "3. Bridge 1\n   Source: example.org/1 [webpage_url_3]\n   Built in 1931.",
        "[Summary]\nIt dates from 1934, says.",
        "[Suggested Queries]\n- tarn architect",
    ]
    assert run.results[0].data["urls"] == [f"https://example.org/{n}" for n in (4, 2, 1)]
    (request,) = run.auxiliary.requests
    assert (request["max_tokens"], request["temperature"]) == (4096, 0)
    assert "5. Bridge 5" in text_of(request)


def test_a_summary_that_keeps_no_hits_is_not_a_failure(run_tool_calls, serper):
    reply = {"kept_indices": [], "no_results_justification": "These are other bridges."}
    run = run_tool_calls(
        search_call(), replies=[reply], serper_text_search=serper(ORGANIC).settings
    )
    assert "NO RELEVANT RESULTS: These are other bridges." in run.text
    assert run.degraded == []


@pytest.mark.parametrize(
    "reply", ["", "I like the first.", {"kept_indices": [0, 9]}, {"summary": "?"}, Http(500)]
)
def test_a_failed_summary_gives_every_result_and_costs_no_second_search(
    run_tool_calls, serper, reply
):
    server = serper(ORGANIC)
    run = run_tool_calls(search_call(), replies=[reply], serper_text_search=server.settings)
    assert "5. Bridge 5" in run.text
    assert run.degraded == ["summarize"]
    again = run_tool_calls(
        search_call(), replies=[{"kept_indices": [2]}], serper_text_search=server.settings
    )
    assert "1. Bridge 2" in again.text
    assert (len(server.requests), again.degraded) == (1, [])


def test_a_model_that_cannot_write_json_is_not_asked(run_tool_calls, serper):
    settings = serper(ORGANIC).settings
    run = run_tool_calls(
        search_call(), replies=["?"], profile={"writes_json": False}, serper_text_search=settings
    )
    assert "5. Bridge 5" in run.text
    assert (run.degraded, run.auxiliary.requests) == ([], [])


@pytest.fixture
def image_gallery(start_server, serper):
    pictures = {
        "/green": Http(200, file_bytes(Image.new("RGB", (2048, 1024), GREEN))),
        "/blue": Http(200, file_bytes(Image.new("RGB", (64, 64), BLUE))),
        "/wall": Http(200, b"<html>no hotlinking</html>"),
    }
    seen = []
    site = start_server(
        lambda received: seen.append(received) or pictures.get(received.path, Http(404))
    )
    items = [
        {"title": "Gone", "imageUrl": f"{site}/gone"},
        {"title": "Green", "imageUrl": f"{site}/green", "link": "https://example.org/g"},
        {"title": "Blue", "imageUrl": f"{site}/wall", "thumbnailUrl": f"{site}/blue"},
    ]
    return serper({"images": items}).settings, seen


def test_the_summariser_sees_thumbnails_and_the_selected_one_is_attached(
    run_tool_calls, image_gallery
):
    settings, seen = image_gallery
    backend = {"serper_text_search": {**settings, "allowed_hosts": ["127.0.0.1"]}}
    run = run_tool_calls(
        search_call(search_type="images"), replies=[{"kept_indices": [2]}], **backend
    )
    assert [picture.size for picture in request_images(run.auxiliary.requests[0])] == [
        (1024, 512),
        (64, 64),
    ]
    assert "1. Blue\n   Image: [tool_generated_image_1]" in run.text
    assert is_near_colour(request_images(run.main.requests[-1])[-1].getpixel((5, 5)), BLUE)

    seen.clear()
    del backend["serper_text_search"]["key"]
    again = run_tool_calls(
        search_call(search_type="images"), replies=[{"kept_indices": [2]}], config=REPLAY, **backend
    )
    assert (again.text, seen) == (run.text, [])


def test_images_at_private_addresses_are_not_fetched(run_tool_calls, image_gallery):
    settings, seen = image_gallery
    run = run_tool_calls(search_call(search_type="images"), serper_text_search=settings)
    assert "only their text was compared" in run.text
    assert (seen, run.degraded) == ([], ["result_pictures"])


def test_with_no_url_memory_addresses_stay_as_they_are(run_tool_calls, image_gallery):
    settings = {**image_gallery[0], "allowed_hosts": ["127.0.0.1"]}
    config = {"memory": {"modules": [{"name": "image"}]}}
    run = run_tool_calls(
        search_call(search_type="images"), config=config, serper_text_search=settings
    )
    assert "https://example.org/g\n   Image: attachment 1" in run.text


def test_retries_on_429(run_tool_calls, serper):
    server = serper(Http(429, {"message": "Too many"}, {"Retry-After": "0"}), Http(503), ORGANIC)
    run = run_tool_calls(search_call(), serper_text_search=server.settings)
    assert "Bridge 1" in run.text
    assert run.degraded == []


@pytest.mark.parametrize(
    ("reply", "attempts", "expected", "kind"),
    [
        (Http(429, {"message": "Rate limit of this key"}), 3, "SEARCH FAILED", "search"),
        (HANG_UP, 3, "SEARCH FAILED", "search"),
        (Http(200, b"<html>Sign in to the Wi-Fi</html>"), 1, "not answer in JSON", "search"),
        (Http(403, b"Forbidden"), 1, "SEARCH FAILED", "search"),
        (
            Http(400, {"message": "Query pattern not allowed for free accounts."}),
            1,
            "plain",
            "search",
        ),
        (Http(400, {"message": "Not enough credits"}), 1, "SEARCH UNAVAILABLE", "serper_account"),
        ({}, 1, "not a search result", "search"),
        ({"message": "Not enough credits", "statusCode": 400}, 1, "credits", "serper_account"),
        ({"message": f"Bad key {SERPER_KEY}"}, 1, "Do not call", "serper_account"),
        ({"error": "Upstream failed"}, 1, "Upstream failed", "search"),
        (Http(401, {"message": f"Bad key {SERPER_KEY}"}), 1, "Do not call", "serper_account"),
    ],
)
def test_an_outage_degrades_the_answer_and_is_not_cached(
    run_tool_calls, serper, reply, attempts, expected, kind
):
    server = serper(*[reply] * attempts, ORGANIC)
    run = run_tool_calls(search_call(), serper_text_search=server.settings)
    assert expected in run.text
    assert (len(server.requests), run.degraded, run.results[0].error) == (attempts, [kind], None)
    assert SERPER_KEY not in repr(run.answer.events)
    assert "webpage_url" not in run.text
    assert "Bridge 1" in run_tool_calls(search_call(), serper_text_search=server.settings).text


def test_searxng(run_tool_calls, start_server):
    result = {"url": "https://example.org/t", "title": "Tarn", "content": "Opened in 1931."}
    server = Searxng(
        [
            {
                "results": [{**result, "publishedDate": None, "img_src": "//example.org/p"}, {}],
                "answers": ["80 m", {"answer": "stone"}],
                "unresponsive_engines": [["google", "timeout"]],
            }
        ]
    )
    calls = search_call(search_type="scholar"), search_call(search_type="patents")
    run = run_tool_calls(*calls, searxng={"base_url": start_server(server)})
    assert [query["categories"] for query in server.requests] == ["science", "general"]
    for expected in ("no patents search", "Answer: 80 m", "Answer: stone", "Opened in 1931."):
        assert expected in run.text
    assert run.results[0].data["urls"] == ["https://example.org/t", "https://example.org/p"]
    assert run.degraded == []


@pytest.mark.parametrize(
    ("reply", "expected", "degraded"),
    [
        ({"results": [], "unresponsive_engines": []}, "NO RELEVANT RESULTS", []),
        (
            {"results": [], "unresponsive_engines": [["bing", "CAPTCHA"]]},
            "bing: CAPTCHA",
            ["search"],
        ),
        (
            {"results": [], "infoboxes": [{"infobox": "Tarn"}], "unresponsive_engines": [["bing"]]},
            "1. Tarn",
            ["search"],
        ),
        ({}, "not a search result", ["search"]),
        (Http(403, b"<html>Forbidden</html>"), "add json to search.formats", ["search"]),
        (Http(429, b"Too Many Requests"), "HTTP 429", ["search"]),
    ],
)
def test_searxng_with_no_results(run_tool_calls, start_server, reply, expected, degraded):
    settings = {"base_url": start_server(server := Searxng([reply]))}
    run = run_tool_calls(search_call(), searxng=settings)
    assert expected in run.text
    assert run.degraded == degraded
    server.script[:] = [{"results": [{"title": "Mended"}]}]
    assert ("Mended" in run_tool_calls(search_call(), searxng=settings).text) == bool(degraded)


ARTICLES = {"Tarn (C++) & Co.": "A bridge builder in Tarn", "Quay": "A quay near the bridge"}


def test_wikipedia(run_tool_calls, start_server):
    wiki = Wiki(ARTICLES)
    url = start_server(wiki)
    run = run_tool_calls(
        search_call("tarn bridge"), wikipedia={"base_url": url, "contact": "me@example.org"}
    )
    assert 'A bridge builder in Tarn\n   …later "on"…' in run.text
    assert "Quay" not in run.text
    assert run.results[0].data["urls"] == [f"{url}/wiki/Tarn_(C%2B%2B)_%26_Co%2E"]
    assert set(wiki.agents) == {f"openvlharness/{__version__} (me@example.org)"}


def test_wikipedia_falls_back_to_matching_any_word(run_tool_calls, start_server):
    run = run_tool_calls(
        search_call("Who designed Quay?", "news"),
        wikipedia={"base_url": start_server(Wiki(ARTICLES))},
    )
    for expected in ("no news search", "No article has all the words", "1. Quay"):
        assert expected in run.text


def test_wikipedia_image_search(run_tool_calls, start_server):
    site = start_server({"/p": Http(200, file_bytes(Image.new("RGB", (64, 64), BLUE)))})
    settings = {
        "base_url": start_server(Wiki(ARTICLES, f"{site}/p")),
        "allowed_hosts": ["127.0.0.1"],
    }
    assert (
        len(run_tool_calls(search_call("bridge", "images"), wikipedia=settings).results[0].images)
        == 1
    )


def test_retries_when_wikipedia_is_busy(run_tool_calls, start_server):
    wiki, busy = Wiki(ARTICLES), [Http(200, {"error": {"code": "cirrussearch-too-busy-error"}})]
    url = start_server(lambda received: busy.pop() if busy else wiki(received))
    run = run_tool_calls(search_call(), wikipedia={"base_url": url})
    assert ("1. Tarn" in run.text, run.degraded) == (True, [])


def test_searxng_operators_are_stripped_from_the_query(run_tool_calls, start_server):
    server = Searxng([{"results": []}])
    run_tool_calls(
        search_call("!! !g wow! :fr site:a.org <3"), searxng={"base_url": start_server(server)}
    )
    assert server.requests[0]["q"] == "g wow! fr site:a.org 3"


def test_wikipedia_errors_are_reported(run_tool_calls, start_server):
    api_error = Http(200, {"error": {"code": "search-text-disabled", "info": "Switched off"}})
    run = run_tool_calls(search_call(), wikipedia={"base_url": start_server(lambda _: api_error)})
    assert "SEARCH FAILED: Wikipedia could not search: Switched off" in run.text
    run = run_tool_calls(
        search_call(), wikipedia={"base_url": start_server(lambda _: Http(200, {}))}
    )
    assert run.degraded == ["search"]

    wiki = Wiki(ARTICLES)
    url = start_server(
        lambda received: api_error if "extracts" in received.path else wiki(received)
    )
    run = run_tool_calls(search_call(), wikipedia={"base_url": url})
    assert "1. Tarn" in run.text
    assert run.degraded == ["search"]

    with closed_port() as url:
        run = run_tool_calls(search_call(), wikipedia={"base_url": url})
    assert "nothing is listening" in run.answer.degradations[0].text


@pytest.mark.parametrize(
    "path", ["St._John's", "a b[1]", "Inc.", "x_(y)", "smile)", "((a))", "q?a=1,", "é!"]
)
def test_a_url_with_special_characters_round_trips_through_its_handle(path):
    urls = WorkingMemory().urls
    assert (
        urls.replace_with_handles(f"{as_url(f'https://example.org/{path}')}\n", "")
        == "[webpage_url_1]\n"
    )
    assert unquote(urls.resolve("webpage_url_1")) == f"https://example.org/{path}"
