"""The three message formats, their parse rates, and the normalization of votes."""

import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from openvlharness.teams.formats import SemiStructuredFormat, StructuredSoftFormat
from openvlharness.teams.record import team_record
from openvlharness.teams.vote import normalize_vote_key
from tests.support.providers import text_of
from tests.support.teams import replies_by_role

TAGGED = (
    "[STATUS]\nCompleted.\n[SUMMARY]\nTwo cups\n[EVIDENCE_OR_TESTS]\nboxes 1, 2\n"
    "[CONFIDENCE]\nHigh, since both are clear\n[NEXT]\nnothing"
)
REPORT = {"status": "blocked", "summary": "s", "confidence": "LOW.", "next": "n", "payload": {}}
OBJECT = json.dumps(REPORT)
CODE = "```python\n" + "print({'a': 1})\n" * 200 + "```"


@pytest.mark.parametrize(
    ("text", "problem"),
    [
        (TAGGED, None),
        (TAGGED.replace("\n", "\r\n"), None),
        (f"[NEXT]\nfirst\n[HOPS]\n2\n{TAGGED.rpartition('[NEXT]')[0]}", None),
        (f"[STATUS]\ndone\n{TAGGED}", None),
        (f"{TAGGED}\n[STATUS]\ndone", "status is 'done'"),
        (TAGGED.replace("[SUMMARY]\n", "[SUMMARY] "), "[SUMMARY] is missing"),
        (TAGGED.replace("[SUMMARY]", "[summary]"), "[SUMMARY] is missing"),
        (TAGGED.replace("nothing", " "), "[NEXT] is missing or empty"),
        (TAGGED.replace("High", "Very high"), "confidence is 'Very'"),
    ],
)
def test_tagged_sections(text, problem):
    problems = SemiStructuredFormat().parse(text).problems
    assert [found[: len(problem)] for found in problems] == ([problem] if problem else [])


@pytest.mark.parametrize(
    ("text", "problem"),
    [
        (f"JSON_REPORT:\n{OBJECT}\nEND_JSON_REPORT", None),
        (f"First {{this}}.\njson_report: {OBJECT} and more", None),
        (f"Here:\n```json\n{OBJECT}\n```", None),
        (f"  {json.dumps(REPORT | {'extra': 1})}", None),
        (f"Here: {OBJECT}", "there is no JSON report"),
        (f"{CODE}\n```json\n{OBJECT}\n```", "there is no JSON report"),
        (f"JSON_REPORT:\n{OBJECT[:-1]}", "the report is not valid JSON"),
        ("JSON_REPORT:\n" + '{"a":' * 100_000, "the report is not valid JSON"),
        (json.dumps(REPORT | {"payload": []}), "payload is not an object"),
        (json.dumps(REPORT | {"status": None}), "status is 'None'"),
        (OBJECT.replace('"next"', '"then"'), "next is missing"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_json_reports(text, problem):
    problems = StructuredSoftFormat().parse(text).problems
    assert [found[: len(problem)] for found in problems] == ([problem] if problem else [])


@pytest.mark.parametrize(
    ("form", "report"),
    [
        (SemiStructuredFormat(), TAGGED),
        (StructuredSoftFormat(), f"JSON_REPORT:\n{OBJECT}\nEND_JSON_REPORT"),
    ],
)
def test_a_hand_off_keeps_the_senders_fields_and_its_artefact(form, report):
    said = f"{report}\n\n{CODE}"
    assert form.parse(form.render(said)).fields == form.parse(said).fields
    assert form.without_report(said) == CODE
    for text in (said, CODE, f"{report[:25]}\n\n{CODE}"):
        assert CODE in form.render(text)


PIECES = [*TAGGED.split("\n"), OBJECT, "JSON_REPORT:", "END_JSON_REPORT", "```", "{", "[MESSAGE]"]


@settings(max_examples=200, deadline=None, derandomize=True, database=None)
@given(st.lists(st.sampled_from(PIECES) | st.text(max_size=5), max_size=12).map("\n".join))
def test_any_message_is_rendered_as_a_valid_report(text):
    for form in (SemiStructuredFormat(), StructuredSoftFormat()):
        assert form.parse(form.render(text)).problems == ()


def test_a_malformed_report_is_recorded_and_not_retried(provider, build_team):
    server = provider(replies_by_role(a=[TAGGED], b=["[STATUS]\nunsure"], c=[f"{TAGGED}\n\nTwo"]))
    roles = dict.fromkeys("abc", "Count.")
    answer = build_team(server, "sequential", roles=roles, communication="semi_structured").ask("?")
    record = {k.removeprefix("communication_"): v for k, v in team_record(answer.events).items()}
    assert (answer.text, len(server.requests)) == ("Two", 3)
    assert "unsure" in text_of(server.requests[2])
    assert (record["parse_rate"], record["render_parse_rate"]) == (2 / 3, 1)
    assert (record["parse_ok"], record["all_parse_ok"]) == (True, False)
    assert (record["report_ok_count"], record["report_total"]) == (2, 3)
    assert record["parse_errors"][0].startswith("b: status is 'unsure'")
    assert [entry["role"] for entry in record["inflight_handoffs"]] == ["a", "b"]


@pytest.mark.parametrize(
    ("one", "other", "same"),
    [
        ("The Cat.", "**cat**", True),
        ("1,000", "1000.0", True),
        ("Ten", "１０", True),
        ("(B)", "b", True),
        ("A", "The", False),
        ("1,5", "15", False),
        ("-3", "3", False),
        ("C++", "C", False),
        ("100", "1", False),
        ("!", ".", False),
    ],
)
def test_equivalent_answers_have_one_vote_key(one, other, same):
    assert (normalize_vote_key(one) == normalize_vote_key(other)) == same
