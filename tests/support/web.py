"""Strict loopback mocks of the search providers, and builders of web pages to visit."""

import json
import re
from dataclasses import dataclass, field
from urllib.parse import parse_qs, urlsplit

from tests.support.http import Http

SERPER_KEY = "serper-test-key"
SERPER_ROUTES = "search images news scholar maps places shopping patents".split()


def scripted_response(script, turn, *arguments):
    """The last entry repeats. One is `Http`, JSON, or a function that gives either."""
    step = script[min(turn, len(script) - 1)]
    step = step(*arguments) if callable(step) else step
    return step if isinstance(step, Http) else Http(200, step)


@dataclass
class Serper:
    """The scraper is at the root. `requests` holds each route and body that was paid for."""

    script: list
    requests: list = field(default_factory=list)

    def __call__(self, received):
        if received.headers.get("X-API-KEY") != SERPER_KEY:
            return Http(403, {"message": "Unauthorized.", "statusCode": 403})
        route, body = received.path.strip("/"), json.loads(received.body)
        if received.method != "POST" or route not in (*SERPER_ROUTES, "lens", ""):
            return Http(404, {"message": "Not found", "statusCode": 404})
        needed = "q" if route in SERPER_ROUTES else "url"
        if received.headers.get("Content-Type") != "application/json" or not body.get(needed):
            return Http(400, {"message": f"Missing {needed} parameter", "statusCode": 400})
        self.requests.append((route, body))
        return scripted_response(self.script, len(self.requests) - 1, body)


def query_of(received):
    return {key: value for key, (value,) in parse_qs(urlsplit(received.path).query).items()}


@dataclass
class Searxng:
    """A mock SearXNG server that replies from `script`, and records `requests`."""

    script: list
    requests: list = field(default_factory=list)

    def __call__(self, received):
        query = query_of(received)
        if urlsplit(received.path).path != "/search" or not query.get("q"):
            return Http(400, {"error": "No query"})
        if query.get("format") != "json":
            return Http(200, b"<html>results</html>")
        self.requests.append(query)
        return scripted_response(self.script, len(self.requests) - 1, query)


@dataclass
class Wiki:
    """Really searches `articles`: for all the words, or for any if they are joined by OR."""

    articles: dict
    picture: str = ""
    agents: list = field(default_factory=list)

    def __call__(self, received):
        query, agent = query_of(received), received.headers.get("User-Agent", "")
        self.agents.append(agent)
        if not re.fullmatch(r"[\w-]+/[\d.]+ \(.+\)", agent):
            return Http(403, b"Please set a user-agent")
        usual = {"action": "query", "format": "json", "formatversion": "2"}
        if not received.path.startswith("/w/api.php?") or not usual.items() <= query.items():
            return Http(404)
        if query.get("list") == "search":
            return Http(200, {"query": {"search": self._search(query["srsearch"])}})
        titles = query["titles"].split("|")
        pages = [{"title": title, "extract": self.articles[title]} for title in titles]
        if "pageimages" in query["prop"]:
            pages[0]["thumbnail"] = {"source": self.picture}
        return Http(200, {"query": {"pages": pages if "exintro" in query else pages[:1]}})

    def _search(self, words):
        rule, terms = any if " OR " in words else all, words.replace(" OR ", " ").lower().split()
        snippet = '<span class="searchmatch">later</span> &quot;on&quot;'
        return [
            {"ns": 0, "title": title, "snippet": snippet}
            for title, text in self.articles.items()
            if rule(term in f"{title} {text}".lower().split() for term in terms)
        ]


def article_html(*paragraphs, title="Tarn Bridge", head=""):
    body = "".join(f"<p>{paragraph}</p>" for paragraph in paragraphs)
    return (
        f"<!DOCTYPE html><html><head>{head}<title>{title}</title><script>track()</script></head>"
        f'<body><nav><a href="/">Home</a> <a href="/shop">Gift shop</a></nav>'
        f"<article>{body}</article><footer>All rights reserved</footer></body></html>"
    )


def text_response(text, encoding="utf-8", kind="text/html"):
    return Http(200, text.encode(encoding), {"Content-Type": kind})


def text_pdf(*pages):
    """A PDF with a line of real text on each page."""
    font = "<</Font<</F1<</Type/Font/Subtype/Type1/BaseFont/Helvetica>>>>>>"
    kids = " ".join(f"{3 + 2 * index} 0 R" for index in range(len(pages)))
    objects = ["<</Type/Catalog/Pages 2 0 R>>", f"<</Type/Pages/Kids[{kids}]/Count {len(pages)}>>"]
    for text in pages:
        drawn = f"BT /F1 12 Tf 20 100 Td ({text}) Tj ET"
        objects += [
            f"<</Type/Page/Parent 2 0 R/MediaBox[0 0 600 200]/Resources{font}"
            f"/Contents {len(objects) + 2} 0 R>>",
            f"<</Length {len(drawn)}>>\nstream\n{drawn}\nendstream",
        ]
    body = "".join(f"{n} 0 obj\n{item}\nendobj\n" for n, item in enumerate(objects, 1))
    return f"%PDF-1.4\n{body}trailer\n<</Root 1 0 R>>\n%%EOF".encode()
