"""Typed answers: JSON coercion, repair, and field-by-field filling."""

import datetime as dt
import json
from decimal import Decimal
from enum import Enum
from typing import Annotated, Any, Literal

import pytest
from pydantic import AliasChoices, BaseModel, BeforeValidator, ConfigDict, Field

from openvlharness import InputError
from openvlharness.agents.field_values import FieldByFieldOutput, fill_free_object
from openvlharness.agents.output import JsonFormat
from openvlharness.agents.types import FormatError
from openvlharness.trajectory.events import Trajectory
from tests.support.images import draw_red_blue_halves
from tests.support.providers import request_images, text_of, zoom_reply


class Shelf(BaseModel):
    cans: int = Field(ge=0)
    brand: str | None = None


@pytest.mark.parametrize(
    "reply",
    [
        '<answer>{"cans": 3}</answer>',
        '<answer>```json\n{"cans": 3}\n```</answer>',
        'The boxes [1, 2] give {"cans": 2}. No, wait: {"cans": 3} it is [sic].',
    ],
)
def test_a_valid_reply_needs_no_repair(provider, agent_for, reply):
    server = provider(reply)
    answer = agent_for(server).ask(draw_red_blue_halves(), "Count the cans", output=Shelf)
    assert (answer.value, answer.text) == (Shelf(cans=3), '{"cans":3,"brand":null}')
    assert (len(server.requests), '"minimum":0' in text_of(server.requests[0])) == (1, True)


@pytest.mark.parametrize("output", [Shelf, Shelf.model_json_schema()], ids=["type", "schema"])
def test_an_invalid_reply_gets_one_repair(provider, agent_for, output):
    server = provider(zoom_reply(), '<answer>{"cans": -3}</answer>', '<answer>{"cans": 3}</answer>')
    answer = agent_for(server).ask(draw_red_blue_halves(), "Count the cans", output=output)
    assert dict(answer.value)["cans"] == 3
    assert (answer.usage["repair"].calls, request_images(server.requests[-1])) == (1, [])
    assert "cannot be used: cans:" in text_of(server.requests[-1])


@pytest.mark.parametrize(
    "reply", ["three", '{"cans": NaN}', '{"x": {"cans": 3}, "y": ', "[" * 5000]
)
def test_a_failed_repair_is_not_retried(provider, agent_for, reply):
    server = provider(reply)
    answer = agent_for(server).ask("Count the cans", output=Shelf)
    assert (answer.status, answer.value, len(server.requests)) == ("no_answer", None, 2)
    assert answer.text == reply.strip()


@pytest.mark.parametrize(
    ("output", "reply", "value"),
    [
        (int, "7", 7),
        (list[int], "[3, 4]\nSource: image [1]", [3, 4]),
        ({"name": "n", "schema": {"type": "integer", "maximum": 10**20}}, "7", 7),
        ({"anyOf": [{"type": "integer"}], "not": {"not": {"$ref": "#/anyOf/0"}}}, "7", 7),
        (str, "7", "7"),
        (list[str], 'So: ["a"]', ["a"]),
        (Literal["left"], "left", "left"),
    ],
)
def test_plain_types(output, reply, value):
    assert JsonFormat(output).extract(reply) == value


@pytest.mark.parametrize(
    "output",
    [
        {"type": "intger"},
        {"$ref": "https://example.invalid/s.json"},
        {"$ref": "#/no"},
        {"$ref": "#"},
        {"count": "integer"},
        {"$schema": [], "type": "string"},
        object(),
        7,
    ],
)
def test_a_wrong_output_is_refused_before_any_call(provider, agent_for, output):
    server = provider("x")
    with pytest.raises(InputError, match=r"(?i)schema"):
        agent_for(server).ask("Why?", output=output)
    assert server.requests == []


class Shop(BaseModel):
    name: str = Field(description="The name of the shop")


class Bill(BaseModel):
    shop: Shop
    total: float
    item_count: int
    year: int
    has_logo: bool
    paid_by: Literal["card", "gift card", "cash"]
    dishes: list[str]
    tip: float | None = None


async def test_a_schema_is_filled_field_by_field():
    replies = {
        "What is the name of the shop?": "Tarn Café",
        "What is the total?": "€1.234,50",
        "How many item are there?": "There are three",
        "What is the year?": "2019",
        "Is there any logo?": "No, none",
        "What is the paid by? Choose from: card, gift card, cash.": "A gift card",
        "What are the dishes?": "soup, bread and tea",
        "What is the tip?": "I cannot tell",
    }

    async def ask(question, path):
        return replies[question]

    assert await FieldByFieldOutput(Bill.model_json_schema()).fill("Read it", ask) == {
        "shop": {"name": "Tarn Café"},
        "total": 1234.5,
        "item_count": 3,
        "year": 2019,
        "has_logo": False,
        "paid_by": "gift card",
        "dishes": ["soup", "bread", "tea"],
    }


async def test_a_schema_too_nested_to_fill_by_field_is_an_error():
    with pytest.raises(InputError, match="too nested"):
        await FieldByFieldOutput(JsonFormat(list[Shop]).schema).fill("Which shops?", None)


class Address(BaseModel):
    city: str | None = None


class Line(BaseModel):
    item: str | None = None
    unit_price: float | None = None


class Order(BaseModel):
    title: str | None = None
    amount_due: float | None = None
    address: Address | None = None
    lines: list[Line] = []


ORDER = Order(title="Tea", amount_due=9.5, address=Address(city="Ely"), lines=[Line(item="cup")])
FILLED = ORDER.model_dump(exclude_none=True)
BOTH_FORMS = pytest.mark.parametrize("output", [Order, Order.model_json_schema()], ids=["py", "js"])


@BOTH_FORMS
@pytest.mark.parametrize(
    "reply",
    [
        {"order": FILLED},
        {"status": "ok", "data": {"order": FILLED}},
        [FILLED],
        {"orders": [FILLED]},
        {"properties": FILLED},
        {"title": "Order", "type": "object", "properties": FILLED, "required": []},
        {"TITLE": "Tea", "Amount Due": 9.5, "Address": {"City": "Ely"}, "Lines": [{"Item": "cup"}]},
        {"title": "Tea", "amountDue": "£9.50", "address": {"x": {"city": "Ely"}}}
        | {"lines": {"items": [{"line": {"item": "cup"}}]}},
        FILLED | {"title": {"type": "string", "value": "Tea"}, "note": "an extra key is allowed"},
    ],
)
def test_a_reply_of_another_shape_keeps_its_values(output, reply):
    assert Order.model_validate(JsonFormat(output).extract(json.dumps(reply))) == ORDER


@BOTH_FORMS
@pytest.mark.parametrize(
    "reply",
    [
        Order.model_json_schema(),
        {"properties": Order.model_json_schema()["properties"]},
        {"type": "object", "title": "Order", "properties": {"amount_due": {"type": "number"}}},
        {"name": "Tea", "sum": 9.5},
        {"error": "I cannot read it"},
        {"first": {"title": "Tea"}, "second": {"title": "Coffee"}},
        {"orders": [{"title": "Tea"}, {"title": "Coffee"}]},
        {"title": "Tea", "details": {"amount_due": 9.5}},
        {"title": "Tea", "city": "Ely"},
        {"title": "Tea", "amount_due_gbp": 9.5},
        {"title": "Tea", "amuont_due": 9.5},
        {"ttl": "Tea", "amount_due": 9.5},
        {"title": "Tea", "lines": [{"item": "cup", "unit_prize": 2}]},
        {"title": "Tea", "address": {"town": "Ely"}},
        {"title": "Tea", "lines": [{"product": "cup"}]},
        {"amount_due": "under 10"},
        {"amount_due": "NaN"},
        {"amount_due": True},
        'Fill {} in: {"name": "Tea"}',
    ],
)
def test_a_reply_whose_values_would_be_lost_is_refused(output, reply):
    with pytest.raises(FormatError):
        JsonFormat(output).extract(reply if isinstance(reply, str) else json.dumps(reply))


@BOTH_FORMS
@pytest.mark.parametrize("reply", ["{}", '{"title": null, "address": null}', '{"order": {}}'])
def test_an_empty_record_is_an_answer_if_the_schema_allows(output, reply):
    assert Order.model_validate(JsonFormat(output).extract(reply)) == Order()


@BOTH_FORMS
@pytest.mark.parametrize(
    "reply",
    [
        '{"amount_due": 9.5, "subtitle": "Tea", "amount_paid": 2}',
        '```json\n{"amount_due": 9.5}\n```\nWith no order, I would have written {}.',
    ],
)
def test_other_keys_and_remarks_leave_the_answer_as_it_is(output, reply):
    assert Order.model_validate(JsonFormat(output).extract(reply)) == Order(amount_due=9.5)


def string_schema(format, **more):
    return {"type": "string", "format": format, **more}


class Colour(Enum):
    DARK_RED = "dark_red"
    RED = "red"


class Aliased(BaseModel):
    model_config = ConfigDict(populate_by_name=True)
    due: float | None = Field(None, alias="Amount (EUR)")
    ref: str | None = Field(None, validation_alias=AliasChoices("reference", "id"))


class Tree(BaseModel):
    name: str
    children: list["Tree"] = []


SIM = 12345678901234567890123
PERCENT = Annotated[float, BeforeValidator(lambda text: float(text.rstrip("%")) / 100)]
CENTS = {"type": "number", "multipleOf": 0.01}
ANCHORED = {"$ref": "#n", "$defs": {"n": {"$anchor": "n", "type": "integer"}}}
DATES = {"type": "array", "items": string_schema("date")}


@pytest.mark.parametrize(
    ("output", "reply", "value"),
    [
        (int, str(SIM), SIM),
        ({"type": "integer"}, f"{SIM}.0", SIM),
        ({"type": "array"}, f"So: [{SIM}, 1.5]", [SIM, 1.5]),
        (Decimal, "12345678901234567890.12", Decimal("12345678901234567890.12")),
        (Decimal, '"1.234,50 €"', Decimal("1234.5")),
        (CENTS, "19.99", 19.99),
        (Annotated[float, Field(multiple_of=0.01)], "1234.57", 1234.57),
        ({"$schema": "http://json-schema.org/draft-07/schema#", **CENTS}, "0.07", 0.07),
        ({"type": "integer", "nullable": True}, "null", None),
        (ANCHORED, "4", 4),
        ({"properties": {"a": CENTS, "b": CENTS}}, '{"a": null, "b": null}', {}),
        ({"properties": {"a": CENTS}, "required": ["b"]}, '{"b": 1}', {"b": 1}),
        (dt.datetime, '"3 May 2020"', dt.datetime(2020, 5, 3)),
        ({"type": "string", "pattern": r"^\p{L}+$"}, "Zoë", "Zoë"),
        (string_schema("phone"), "0171 2345", "0171 2345"),
        (str, "1.10", "1.10"),
        (str, "007", "007"),
        (str | None, '"null"', "null"),
        (list[str], "[90210, 1.10]", ["90210", "1.10"]),
        (int | str, '"007"', "007"),
        (float | str, "1.5", 1.5),
        (PERCENT, '"45%"', 0.45),
        (Colour, "Dark Red", Colour.DARK_RED),
        ({"enum": ["A", "A-", None, 3]}, '"a-"', "A-"),
        (tuple[int, dt.date], '[1, "3 May 2020"]', (1, dt.date(2020, 5, 3))),
        (Aliased, '{"due": 2, "id": "x"}', Aliased(due=2, ref="x")),
        (
            Tree,
            '{"name": "a", "children": [{"Name": "b"}]}',
            Tree(name="a", children=[Tree(name="b")]),
        ),
        (Address | Line, '{"item": "cup"}', Line(item="cup")),
        (Address | Line, '{"City": "Ely"}', Address(city="Ely")),
        (dict[str, Any], '{"type": "object", "size": 1.5}', {"type": "object", "size": 1.5}),
        (
            {"type": "object", "properties": {"a": {}}, "additionalProperties": CENTS},
            '{"b": 1}',
            {"b": 1},
        ),
        (dt.date, "27/08/2021", dt.date(2021, 8, 27)),
        (dt.date, '"20210827"', dt.date(2021, 8, 27)),
        (string_schema("date"), '"Aug 27, 2021"', "2021-08-27"),
        (string_schema("date", description="Printed as DD/MM/YY"), '"03/04/21"', "2021-04-03"),
        (DATES, '["03/04/2021", "04/30/2021"]', ["2021-03-04", "2021-04-30"]),
        (string_schema("date-time"), '"27/08/2021 2:05 PM"', "2021-08-27T14:05:00"),
        (string_schema("date-time"), '"2021-08-27 14:05:00+02:00"', "2021-08-27T14:05:00+02:00"),
        (string_schema("email"), "a.b+c@example.org", "a.b+c@example.org"),
    ],
)
def test_what_the_schema_allows_is_accepted_exactly(output, reply, value):
    extracted = JsonFormat(output).extract(reply)
    assert (extracted, type(extracted)) == (value, type(value))


@pytest.mark.parametrize(
    ("output", "reply"),
    [
        (string_schema("date"), '"30/02/2021"'),
        (string_schema("date"), '"2021-13-01"'),
        (string_schema("date"), '"03/04/2021"'),
        (dt.date, '"03/04/2021"'),
        (dt.datetime, "2021"),
        (string_schema("date-time"), '"yesterday"'),
        (string_schema("time"), '"25:00:00"'),
        (string_schema("email"), '"a at example.org"'),
        (string_schema("uri"), '"the website"'),
        (string_schema("uuid"), '"123"'),
        (string_schema("duration"), '"long"'),
        (CENTS, "19.995"),
        (float, "1e999"),
        (int, '"2.5"'),
        (str, '{"type": "string"}'),
        ({"properties": {"a": {"type": "string"}}}, "I cannot tell"),
        ({"type": "object"}, '{"type": "object"}'),
    ],
)
def test_values_outside_the_schema_are_rejected(output, reply):
    with pytest.raises(FormatError):
        JsonFormat(output).extract(reply)


class Card(BaseModel):
    kind: Literal["card"]


class Cash(BaseModel):
    kind: Literal["cash"]


NO_JSON = {"profile": {"writes_json": False, "calls_tools": False}}


@pytest.mark.parametrize(
    ("output", "reply", "value"),
    [
        (float, "The balance on 3 May is 1 250,75 €-", -1250.75),
        (int, f"It is {SIM}.", SIM),
        (Decimal, "$12,345,678,901,234,567.89", Decimal("12345678901234567.89")),
        (Decimal, "(19.90)", Decimal("-19.9")),
        (CENTS, "$19.99", 19.99),
        (float | None, "It is not shown.", None),
        (str | None, "N/A", None),
        (str, "00420", "00420"),
        (str, "None", "None"),
        (str | None, "Unknown Pleasures", "Unknown Pleasures"),
        (Card | Cash, "In cash", Cash(kind="cash")),
        (int | str, "B12", "B12"),
        (int | str, "12", 12),
        (int | Literal["many"], "There are many.", "many"),
        (Literal[1, 5, 15], "Fifteen", 15),
        (Literal["none", "some"] | None, "None", "none"),
        (Colour, "It is dark red.", Colour.DARK_RED),
        (Literal["card", "cash"], "Not card, but cash.", "cash"),
        (bool, "Yes, there is no doubt.", True),
        (dt.date, "It was issued on 27 Aug 2021.", dt.date(2021, 8, 27)),
        (dt.time, "At 2:05 pm", dt.time(14, 5)),
        (string_schema("email"), "Write to jo@example.org.", "jo@example.org"),
        (list[float], "1,250.50, -3 and (4.50)", [1250.5, -3, -4.5]),
        (list[int], "[1, 2, 3, 4]", [1, 2, 3, 4]),
        (list[int], "10,20,30", [10, 20, 30]),
        (list[str], "None.", []),
        (DATES, "May 3, 2020 and June 4, 2021", ["2020-05-03", "2021-06-04"]),
        (tuple[str, int], "cups, 3", ("cups", 3)),
        (Aliased, "2", Aliased(due=2, ref="2")),
        (Line, "Not shown", Line()),
        (
            {"allOf": [{"properties": {"v": {"const": 1}}}, Address.model_json_schema()]},
            "Ely",
            {"v": 1, "city": "Ely"},
        ),
        ({"type": "object"}, "A red cup", {"answer": "A red cup"}),
    ],
)
def test_field_by_field(provider, agent_for, output, reply, value):
    agent = agent_for(provider(reply), entry=NO_JSON)
    answer = agent.ask(draw_red_blue_halves(), "What is the value?", output=output)
    assert (answer.status, answer.value, type(answer.value)) == ("answered", value, type(value))


@pytest.mark.parametrize(
    ("output", "reply"),
    [
        (float, "Fewer than 60"),
        (float | None, "60 or 70"),
        (float, "There is no total."),
        (int, "2.5"),
        (dt.date, "03/04/2021"),
        (string_schema("date"), "31/04/2021"),
        (Literal["card", "cash"], "Card or cash"),
        (bool, "I have no idea"),
        (list[int], "I cannot tell"),
        (list[int], "3, more than 4"),
        ({"properties": {"total": CENTS, "day": string_schema("date")}}, "a blur"),
    ],
)
def test_an_unreadable_field_is_no_answer(provider, agent_for, output, reply):
    agent = agent_for(provider(reply), entry=NO_JSON)
    assert (
        agent.ask(draw_red_blue_halves(), "What is the value?", output=output).status == "no_answer"
    )


def test_a_tool_caller_that_writes_no_json_may_answer_in_a_sentence(provider, agent_for):
    agent = agent_for(provider("On 3 May it was -$8.20"), entry={"profile": {"writes_json": False}})
    assert agent.ask(draw_red_blue_halves(), "What is the balance?", output=float).value == -8.2


def test_an_ambiguous_date_is_never_settled_silently(provider, agent_for):
    schema = {"properties": {"shop": {"type": "string"}, "day": string_schema("date")}}
    by_field = agent_for(provider("Tarn", "03/04/21"), entry=NO_JSON).ask("Read", output=schema)
    assert by_field.value == {"shop": "Tarn"}
    assert "2021-04-03 or 2021-03-04" in by_field.degradations[-1].text
    server = provider('<answer>{"day": "03/04/21"}</answer>', '{"day": "2021-04-03"}')
    repaired = agent_for(server).ask("Read", output=schema)
    assert [note.kind for note in repaired.degradations] == ["ambiguous_date"]


def test_a_long_integer_survives_the_trajectory(provider, agent_for):
    answer = agent_for(provider(f'{{"cans": {SIM}}}')).ask("Count", output=Shelf)
    stored = list(Trajectory.from_json(answer.trajectory.to_json()))[-1].body
    assert (answer.text, stored.value["cans"]) == (f'{{"cans":{SIM},"brand":null}}', SIM)


@pytest.mark.parametrize(
    ("question", "replies", "value"),
    [
        (
            "How many cups are there? Reply in JSON.",
            {"How many cups are there?": "3"},
            {"answer": 3},
        ),
        (
            "Return a JSON object with the keys shop, total and tip.",
            {
                "What is the shop?": "Tarn",
                "What is the total?": "The total is 4.50",
                "What is the tip?": "None",
            },
            {"shop": "Tarn", "total": 4.5, "tip": None},
        ),
        ('Which code? Answer as {"code": "..."}', {"Which code?": "007"}, {"code": "007"}),
    ],
)
async def test_an_object_without_a_schema(question, replies, value):
    async def ask(text, path):
        return replies[text]

    assert await fill_free_object(question, "", ask) == value
