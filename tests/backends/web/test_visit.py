import threading

import pytest

from openvlharness.backends.web import visit as web_visit
from openvlharness.backends.web.visit import parse_html, select_passages
from tests.support.http import Http
from tests.support.images import file_bytes, halves, pdf
from tests.support.providers import call, text_of
from tests.support.web import Wiki, article, served, text_pdf

HERE = {"allowed_hosts": ["127.0.0.1"]}
FACT = "The bridge was opened in 1931 by the mayor."
FILLER = [f"Paragraph {n} tells at some length of the weather over the lake." for n in range(3000)]
FOUND = {"rationale": "It is stated.", "evidence": FACT, "summary": "In 1931."}


def visit(*urls, goal="when it was opened"):
    return call("Webpage_Visit_Tool", urls=list(urls), goal=goal)


def test_a_search_result_is_read_by_its_handle(use, serve):
    wiki, page = Wiki({"Tarn": "A bridge"}), served(article(*FILLER[:9], FACT))
    site = serve(lambda received: page if received.path == "/wiki/Tarn" else wiki(received))
    run = use(
        call("Text_Search_Tool", query="bridge"),
        visit("webpage_url_9"),
        visit("[webpage_url_1]"),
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


def test_pages_are_fetched_concurrently_and_fail_independently(use, serve):
    together = threading.Barrier(3, timeout=10)

    def site(received):
        together.wait()
        return Http(404) if received.path == "/b" else served(received.path, kind="text/plain")

    url = serve(site)
    run = use(visit(f"{url}/a", f"{url}/b", f"{url}/c", f"{url}/a"), direct_fetch=HERE)
    first, second, third = run.text.split("\n\n=======\n\n")
    assert first.endswith("Evidence:\n/a")
    assert "FETCH FAILED: the server answered HTTP 404" in second
    assert third.endswith("Evidence:\n/c")
    assert run.degraded == []


def test_a_replay_cache_miss_fails_only_that_page(use, serve):
    url = serve({"/a": served(article(FACT))})
    use(visit(f"{url}/a"), direct_fetch=HERE)
    run = use(
        visit(f"{url}/a", f"{url}/b"), config={"cache": {"mode": "replay"}}, direct_fetch=HERE
    )
    first, second = run.text.split("\n\n=======\n\n")
    assert FACT in first
    assert "FETCH FAILED: this call is not in the cache" in second
    assert run.degraded == ["fetch"]


def test_a_parser_crash_fails_only_that_page(use, serve, monkeypatch):
    def overflow(markup):
        raise RecursionError("too deep")

    monkeypatch.setattr(web_visit, "parse_html", overflow)
    url = serve({"/a": served(FACT, kind="text/plain"), "/b": served(article("Deep."))})
    run = use(visit(f"{url}/a", f"{url}/b"), direct_fetch=HERE)
    assert FACT in run.text
    assert "FETCH FAILED: RecursionError: too deep" in run.text
    assert run.degraded == ["fetch"]


def test_nothing_relevant_is_a_result(use, serve):
    url = serve({"/": served(article(*FILLER[:9]))})
    run = use(visit(url), replies=[{"evidence": "", "summary": "Weather."}], direct_fetch=HERE)
    assert "Nothing on this page bears on the goal." in run.text
    assert "Paragraph" not in run.text
    assert run.degraded == []


@pytest.mark.parametrize("reply", ["No JSON here. " * 900, {"summary": "?"}, Http(500)])
def test_the_fallback_is_bounded_and_finds_the_goal(use, serve, reply):
    url = serve({"/": served("\n".join([*FILLER, FACT, *FILLER[:50]]), kind="text/plain")})
    run = use(visit(url), replies=[reply], direct_fetch=HERE)
    assert FACT in run.text
    assert len(run.text) < 6300
    assert len(text_of(run.auxiliary.requests[0])) < 122_000
    assert run.degraded == ["extract"]


def test_passages_in_a_script_without_spaces():
    text = "今天湖上的天气很好。" * 900 + "大桥于一九三一年通车。" + "今天湖上的天气很好。" * 900
    assert "一九三一" in select_passages(text, "大桥何时通车", 2000)


def test_a_50_megabyte_page_is_truncated(use, serve):
    huge = article(FACT, *FILLER[:9], f"<script>{'x' * 50 * 2**20}</script>")
    run = use(visit(serve({"/": served(huge)})), direct_fetch=HERE)
    assert FACT in run.text
    assert "Only the first part" in run.text


def test_a_page_of_very_many_elements_is_read_in_one_pass(use, serve, monkeypatch):
    parse_html(article(FACT))  # which imports trafilatura quietly
    monkeypatch.delattr("trafilatura.extract")
    rows = (
        f'<tr><td>Entry {n}</td><td><a href="/{n}">on</a> <b>file</b></td></tr>'
        for n in range(26_000)
    )
    page = article(f"<table>{''.join(rows)}</table>", FACT)
    run = use(visit(serve({"/": served(page)})), direct_fetch=HERE)
    assert "Evidence:\nEntry 0 | on file\nEntry 1 | on file\n" in run.text
    assert run.text.endswith(f"Entry 25999 | on file\n{FACT}")


def forward(target):
    head = f'<meta http-equiv="Refresh" content="0; URL={target}">'
    return served(f"<html><head>{head}</head><body>Redirecting...</body></html>")


def test_meta_redirects_are_followed_within_the_limit_and_the_guard(use, serve):
    private = serve({"/": served(article(FACT))})
    pages = {"/a": forward("b"), "/b": served(article(FACT)), "/out": forward(private)}
    url = serve({**pages, "/c": forward("d"), "/d": forward("c")})
    only = {"allowed_hosts": [url.removeprefix("http://")]}
    run = use(visit(f"{url}/a", f"{url}/c", f"{url}/out"), direct_fetch=only)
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
def test_legacy_encodings(use, serve, text, encoding, kind, head):
    url = serve({"/": served(article(text * 8, head=head), encoding, kind)})
    assert text.strip() in use(visit(url), direct_fetch=HERE).text


@pytest.mark.parametrize(
    "page",
    [
        Http(200, text_pdf("Contents", FACT), {"Content-Type": "application/pdf"}),
        Http(200, text_pdf(FACT)),
        served(f"<p>{FACT}</p>"),
        served(f'<?xml version="1.0" encoding="utf-8"?>{article(FACT)}'),
        served(article(*FILLER[:99], "This is how a captcha works.", FACT)),
        served(article(*FILLER[:16], FACT, "This site is protected by reCAPTCHA.")),
        served(article(FACT, "This site is protected by reCAPTCHA.")),
        served(article(*FILLER[:9], FACT, "Please enable JavaScript to see the comments.")),
        served(article(*FILLER[:9], FACT, head='<meta http-equiv="refresh" content="600;url=/x">')),
        Http(200, (RUSSIAN + FACT).encode() + b"\xff", {"Content-Type": "text/plain"}),
    ],
)
def test_documents_and_odd_pages(use, serve, page):
    assert FACT in use(visit(serve({"/": page})), direct_fetch=HERE).text


@pytest.mark.parametrize(
    ("page", "cause"),
    [
        (served(article("Checking.", title="Just a moment...")), "check for robots"),
        (served("<html><body><script>app()</script></body></html>"), "no text"),
        (served(""), "no text"),
        (served("<noscript>You need to enable JavaScript to run this app.</noscript>"), "no text"),
        (served("<p>Redirecting...</p>"), "no text"),
        (served("<p>Loading…</p>"), "no text"),
        (served("<p>Please complete the CAPTCHA to go on.</p>"), "check for robots"),
        (Http(403), "HTTP 403"),
        (Http(429), "HTTP 429"),
        (Http(200, pdf([halves()])), "a scan"),
        (Http(200, b"%PDF-1.4 and no more"), "damaged"),
        (Http(200, file_bytes(halves()), {"Content-Type": "image/png"}), "not a page"),
        (Http(200, b"", {"Content-Length": 50 * 2**20}), "larger than the limit"),
    ],
)
def test_a_page_that_cannot_be_read_shows_on_the_answer(use, serve, page, cause):
    run = use(visit(serve({"/": page})), replies=["unused"], direct_fetch=HERE)
    assert "FETCH FAILED" in run.text
    assert cause in run.results[0].data["pages"][0]["error"]
    assert (run.degraded, run.auxiliary.requests) == (["fetch"], [])


def test_loopback_pages_need_allowed_hosts_even_when_cached(use, serve, tmp_path):
    (tmp_path / "notes.txt").write_text(FACT)
    url = serve({"/": served(FACT, kind="text/plain")})
    assert FACT in use(visit(url), direct_fetch=HERE).text
    run = use(visit(url, (tmp_path / "notes.txt").as_uri()), direct_fetch={})
    assert "not a public address" in run.text
    assert "only http and https" in run.text
    assert FACT not in run.text


def test_serper_scrapes_each_page_once(use, serper):
    server = serper({"text": FACT, "metadata": {"og:title": "Tarn", "description": "A bridge."}})
    for goal in ("when", "who"):
        step = call("Webpage_Visit_Tool", urls="example.org/t", goal=goal)
        run = use(step, serper_webpage_visit=server.settings)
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
def test_serper_errors_are_reported(use, serper, reply, degraded):
    run = use(visit("example.org/t"), serper_webpage_visit=serper(reply).settings)
    assert "FETCH FAILED" in run.text
    assert run.degraded == degraded


def test_a_404_means_a_missing_page_only_from_a_verified_scraper(use, serper):
    settings = serper({"text": FACT}, Http(404, {"message": "Page not found"})).settings
    wrong = {**settings, "base_url": f"{settings['base_url']}/scrape"}
    (note,) = use(visit("example.org/t"), serper_webpage_visit=wrong).answer.degradations
    assert "check serper_webpage_visit's base_url" in note.text
    run = use(visit("example.org/t"), visit("example.org/gone"), serper_webpage_visit=settings)
    assert "FETCH FAILED" in run.text
    assert run.degraded == []


def test_a_scrape_of_50_megabytes_is_cut(use, serper):
    server = serper({"text": FACT + " lake" * 10 * 2**20})
    run = use(visit("example.org/t"), serper_webpage_visit=server.settings)
    assert FACT in run.text
    assert len(run.results[0].data["pages"][0]["text"]) <= 120_000
