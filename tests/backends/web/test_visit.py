import threading

import pytest

from openvlharness.backends.web import visit as web_visit
from openvlharness.backends.web.visit import parse_html, select_passages
from tests.support.http import Http
from tests.support.images import draw_red_blue_halves, file_bytes, pdf_bytes
from tests.support.providers import call_reply, text_of
from tests.support.web import Wiki, article_html, text_pdf, text_response

HERE = {"allowed_hosts": ["127.0.0.1"]}
FACT = "The bridge was opened in 1931 by the mayor."
FILLER = [f"Paragraph {n} tells at some length of the weather over the lake." for n in range(3000)]
FOUND = {"rationale": "It is stated.", "evidence": FACT, "summary": "In 1931."}


def visit_call(*urls, goal="when it was opened"):
    return call_reply("Webpage_Visit_Tool", urls=list(urls), goal=goal)


def test_a_search_result_is_read_by_its_handle(run_tool_calls, start_server):
    wiki, page = Wiki({"Tarn": "A bridge"}), text_response(article_html(*FILLER[:9], FACT))
    site = start_server(lambda received: page if received.path == "/wiki/Tarn" else wiki(received))
    run = run_tool_calls(
        call_reply("Text_Search_Tool", query="bridge"),
        visit_call("webpage_url_9"),
        visit_call("[webpage_url_1]"),
        replies=[{"kept_indices": [1]}, FOUND],
        wikipedia={"base_url": site},
        direct_fetch=HERE,
    )
    assert "there is no web page 'webpage_url_9'" in run.results[1].text
    assert run.text.endswith(f"Evidence:\n{FACT}\nSummary:\nIn 1931.")
    (record,) = run.results[-1].data["pages"]
    assert list(record) == ["url", "text", "evidence", "summary", "error"]
    read = text_of(run.auxiliary.requests[-1])
    assert FACT in read
    assert not any(clutter in read for clutter in ("Gift shop", "track()", "rights reserved"))


def test_pages_are_fetched_concurrently_and_fail_independently(run_tool_calls, start_server):
    together = threading.Barrier(3, timeout=10)

    def site(received):
        together.wait()
        return (
            Http(404) if received.path == "/b" else text_response(received.path, kind="text/plain")
        )

    url = start_server(site)
    run = run_tool_calls(
        visit_call(f"{url}/a", f"{url}/b", f"{url}/c", f"{url}/a"), direct_fetch=HERE
    )
    first, second, third = run.text.split("\n\n=======\n\n")
    assert first.endswith("Evidence:\n/a")
    assert "FETCH FAILED: the server answered HTTP 404" in second
    assert third.endswith("Evidence:\n/c")
    assert run.degraded == []


def test_a_replay_cache_miss_fails_only_that_page(run_tool_calls, start_server):
    url = start_server({"/a": text_response(article_html(FACT))})
    run_tool_calls(visit_call(f"{url}/a"), direct_fetch=HERE)
    run = run_tool_calls(
        visit_call(f"{url}/a", f"{url}/b"), config={"cache": {"mode": "replay"}}, direct_fetch=HERE
    )
    first, second = run.text.split("\n\n=======\n\n")
    assert FACT in first
    assert "FETCH FAILED: this call is not in the cache" in second
    assert run.degraded == ["fetch"]


def test_a_parser_crash_fails_only_that_page(run_tool_calls, start_server, monkeypatch):
    def overflow(markup):
        raise RecursionError("too deep")

    monkeypatch.setattr(web_visit, "parse_html", overflow)
    url = start_server(
        {"/a": text_response(FACT, kind="text/plain"), "/b": text_response(article_html("Deep."))}
    )
    run = run_tool_calls(visit_call(f"{url}/a", f"{url}/b"), direct_fetch=HERE)
    assert FACT in run.text
    assert "FETCH FAILED: RecursionError: too deep" in run.text
    assert run.degraded == ["fetch"]


def test_nothing_relevant_is_a_result(run_tool_calls, start_server):
    url = start_server({"/": text_response(article_html(*FILLER[:9]))})
    run = run_tool_calls(
        visit_call(url), replies=[{"evidence": "", "summary": "Weather."}], direct_fetch=HERE
    )
    assert "Nothing on this page bears on the goal." in run.text
    assert "Paragraph" not in run.text
    assert run.degraded == []


@pytest.mark.parametrize("reply", ["No JSON here. " * 900, {"summary": "?"}, Http(500)])
def test_the_fallback_is_bounded_and_finds_the_goal(run_tool_calls, start_server, reply):
    url = start_server(
        {"/": text_response("\n".join([*FILLER, FACT, *FILLER[:50]]), kind="text/plain")}
    )
    run = run_tool_calls(visit_call(url), replies=[reply], direct_fetch=HERE)
    assert FACT in run.text
    assert len(run.text) < 6300
    assert len(text_of(run.auxiliary.requests[0])) < 122_000
    assert run.degraded == ["extract"]


def test_passages_in_a_script_without_spaces():
    text = "今天湖上的天气很好。" * 900 + "大桥于一九三一年通车。" + "今天湖上的天气很好。" * 900
    assert "一九三一" in select_passages(text, "大桥何时通车", 2000)


def test_a_50_megabyte_page_is_truncated(run_tool_calls, start_server):
    huge = article_html(FACT, *FILLER[:9], f"<script>{'x' * 50 * 2**20}</script>")
    run = run_tool_calls(visit_call(start_server({"/": text_response(huge)})), direct_fetch=HERE)
    assert FACT in run.text
    assert "Only the first part" in run.text


def test_a_page_of_very_many_elements_is_read_in_one_pass(
    run_tool_calls, start_server, monkeypatch
):
    parse_html(article_html(FACT))  # which imports trafilatura quietly
    monkeypatch.delattr("trafilatura.extract")
    rows = (
        f'<tr><td>Entry {n}</td><td><a href="/{n}">on</a> <b>file</b></td></tr>'
        for n in range(26_000)
    )
    page = article_html(f"<table>{''.join(rows)}</table>", FACT)
    run = run_tool_calls(visit_call(start_server({"/": text_response(page)})), direct_fetch=HERE)
    assert "Evidence:\nEntry 0 | on file\nEntry 1 | on file\n" in run.text
    assert run.text.endswith(f"Entry 25999 | on file\n{FACT}")


def redirect_page(target):
    head = f'<meta http-equiv="Refresh" content="0; URL={target}">'
    return text_response(f"<html><head>{head}</head><body>Redirecting...</body></html>")


def test_meta_redirects_are_followed_within_the_limit_and_the_guard(run_tool_calls, start_server):
    private = start_server({"/": text_response(article_html(FACT))})
    pages = {
        "/a": redirect_page("b"),
        "/b": text_response(article_html(FACT)),
        "/out": redirect_page(private),
    }
    url = start_server({**pages, "/c": redirect_page("d"), "/d": redirect_page("c")})
    only = {"allowed_hosts": [url.removeprefix("http://")]}
    run = run_tool_calls(visit_call(f"{url}/a", f"{url}/c", f"{url}/out"), direct_fetch=only)
    moved, circle, out = run.results[0].data["pages"]
    assert FACT in moved["text"]
    assert "only redirects" in circle["error"]
    assert "not a public address" in out["error"]


RUSSIAN = "Мост через озеро был открыт в 1931 году, и с тех пор по нему ходят поезда. "


@pytest.mark.parametrize(
    ("text", "encoding", "kind", "head"),
    [
        (RUSSIAN, "cp1251", "text/html; charset=windows-1251", ""),
        (RUSSIAN, "cp1251", "text/html", ""),
        (RUSSIAN, "koi8-r", "text/html; charset=nonsense", '<meta charset="koi8-r">'),
        (RUSSIAN, "utf-8", "text/html; charset=iso-8859-1", ""),
        (RUSSIAN, "utf-16", "text/html", ""),
        (RUSSIAN, "cp1251", "text/html; charset=utf-8", '<meta charset="windows-1251">'),
        (RUSSIAN, "cp1251", "text/html; charset=iso-8859-1", '<meta charset="windows-1251">'),
        (RUSSIAN, "cp1251", "text/html; charset=utf-8", ""),
        (FACT, "ascii", "text/html", '<meta charset="utf-16">'),
        (FACT, "ascii", "text/html; charset=utf-16", ""),
        ("The café’s bridge cost €5. ", "cp1252", "text/html; charset=ISO-8859-1", ""),
        (
            "橋は①昭和六年に開通した。",
            "cp932",
            "text/html",
            '<meta http-equiv="Content-Type" content="text/html; charset=Shift_JIS">',
        ),
    ],
)
def test_legacy_encodings(run_tool_calls, start_server, text, encoding, kind, head):
    url = start_server({"/": text_response(article_html(text * 8, head=head), encoding, kind)})
    assert text.strip() in run_tool_calls(visit_call(url), direct_fetch=HERE).text


@pytest.mark.parametrize(
    "page",
    [
        Http(200, text_pdf("Contents", FACT), {"Content-Type": "application/pdf"}),
        Http(200, text_pdf(FACT)),
        text_response(f"<p>{FACT}</p>"),
        text_response(f'<?xml version="1.0" encoding="utf-8"?>{article_html(FACT)}'),
        text_response(article_html(*FILLER[:99], "This is how a captcha works.", FACT)),
        text_response(article_html(*FILLER[:16], FACT, "This site is protected by reCAPTCHA.")),
        text_response(article_html(FACT, "This site is protected by reCAPTCHA.")),
        text_response(
            article_html(*FILLER[:9], FACT, "Please enable JavaScript to see the comments.")
        ),
        text_response(
            article_html(*FILLER[:9], FACT, head='<meta http-equiv="refresh" content="600;url=/x">')
        ),
        Http(200, (RUSSIAN + FACT).encode() + b"\xff", {"Content-Type": "text/plain"}),
    ],
)
def test_documents_and_odd_pages(run_tool_calls, start_server, page):
    assert FACT in run_tool_calls(visit_call(start_server({"/": page})), direct_fetch=HERE).text


@pytest.mark.parametrize(
    ("page", "cause"),
    [
        (text_response(article_html("Checking.", title="Just a moment...")), "check for robots"),
        (text_response("<html><body><script>app()</script></body></html>"), "no text"),
        (text_response(""), "no text"),
        (
            text_response("<noscript>You need to enable JavaScript to run this app.</noscript>"),
            "no text",
        ),
        (text_response("<p>Redirecting...</p>"), "no text"),
        (text_response("<p>Loading…</p>"), "no text"),
        (text_response("<p>Please complete the CAPTCHA to go on.</p>"), "check for robots"),
        (Http(403), "HTTP 403"),
        (Http(429), "HTTP 429"),
        (Http(200, pdf_bytes([draw_red_blue_halves()])), "a scan"),
        (Http(200, b"%PDF-1.4 and no more"), "damaged"),
        (
            Http(200, file_bytes(draw_red_blue_halves()), {"Content-Type": "image/png"}),
            "not a page",
        ),
        (Http(200, b"", {"Content-Length": 50 * 2**20}), "larger than the limit"),
    ],
)
def test_a_page_that_cannot_be_read_shows_on_the_answer(run_tool_calls, start_server, page, cause):
    run = run_tool_calls(
        visit_call(start_server({"/": page})), replies=["unused"], direct_fetch=HERE
    )
    assert "FETCH FAILED" in run.text
    assert cause in run.results[0].data["pages"][0]["error"]
    assert (run.degraded, run.auxiliary.requests) == (["fetch"], [])


def test_loopback_pages_need_allowed_hosts_even_when_cached(run_tool_calls, start_server, tmp_path):
    (tmp_path / "notes.txt").write_text(FACT)
    url = start_server({"/": text_response(FACT, kind="text/plain")})
    assert FACT in run_tool_calls(visit_call(url), direct_fetch=HERE).text
    run = run_tool_calls(visit_call(url, (tmp_path / "notes.txt").as_uri()), direct_fetch={})
    assert "not a public address" in run.text
    assert "only http and https" in run.text
    assert FACT not in run.text


def test_serper_scrapes_each_page_once(run_tool_calls, serper):
    server = serper({"text": FACT, "metadata": {"og:title": "Tarn", "description": "A bridge."}})
    for goal in ("when", "who"):
        step = call_reply("Webpage_Visit_Tool", urls="example.org/t", goal=goal)
        run = run_tool_calls(step, serper_webpage_visit=server.settings)
    assert server.requests == [("", {"url": "https://example.org/t"})]
    head = "URL: https://example.org/t\nTitle: Tarn\nGoal: who"
    assert run.text == f"{head}\nEvidence:\n{FACT}\nSummary:\nA bridge."


@pytest.mark.parametrize(
    ("reply", "degraded"),
    [
        ({}, ["fetch"]),
        ({"text": "Access Denied", "metadata": None}, ["fetch"]),
        (Http(500, {"message": "Scraping failed"}), ["fetch"]),
        (Http(400, {"message": "Not enough credits", "statusCode": 400}), ["serper_account"]),
    ],
)
def test_serper_errors_are_reported(run_tool_calls, serper, reply, degraded):
    run = run_tool_calls(visit_call("example.org/t"), serper_webpage_visit=serper(reply).settings)
    assert "FETCH FAILED" in run.text
    assert run.degraded == degraded


def test_a_404_means_a_missing_page_only_from_a_verified_scraper(run_tool_calls, serper):
    settings = serper({"text": FACT}, Http(404, {"message": "Page not found"})).settings
    wrong = {**settings, "base_url": f"{settings['base_url']}/scrape"}
    (note,) = run_tool_calls(
        visit_call("example.org/t"), serper_webpage_visit=wrong
    ).answer.degradations
    assert "check serper_webpage_visit's base_url" in note.text
    run = run_tool_calls(
        visit_call("example.org/t"), visit_call("example.org/gone"), serper_webpage_visit=settings
    )
    assert "FETCH FAILED" in run.text
    assert run.degraded == []


def test_a_scrape_of_50_megabytes_is_cut(run_tool_calls, serper):
    server = serper({"text": FACT + " lake" * 10 * 2**20})
    run = run_tool_calls(visit_call("example.org/t"), serper_webpage_visit=server.settings)
    assert FACT in run.text
    assert len(run.results[0].data["pages"][0]["text"]) <= 120_000
