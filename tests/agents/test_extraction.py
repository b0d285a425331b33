"""Typed answers about documents, whose pages have a text layer unless they are a photo."""

import json
from datetime import date
from decimal import Decimal

import pytest
from pydantic import BaseModel

from tests.support.providers import text_of
from tests.support.web import text_pdf

TINY = {"calls_tools": False, "writes_json": False, "brief": True}


class Item(BaseModel):
    description: str
    quantity: int
    unit_price: Decimal


class Invoice(BaseModel):
    vendor: str | None = None
    invoice_date: date | None = None
    total: Decimal | None = None
    tip: float | None = None
    items: list[Item] = []


class Lease(BaseModel):
    landlord: str | None
    start_date: date | None
    security_deposit: float | None
    pet_fee: float | None


@pytest.fixture
def invoice(examples):
    return examples / "receipts" / "invoice.pdf"


@pytest.fixture
def tiny(provider, agent_for):
    server = provider("printing")
    return server, agent_for(server, entry={"profile": TINY}, tools=["ocr"])


def test_code_fills_an_invoice_without_the_model(tiny, invoice):
    server, agent = tiny
    answer = agent.ask(invoice, "Read this invoice.", output=Invoice)
    value = answer.value
    assert (value.vendor, value.invoice_date) == ("Larkspur Printing LLC", date(2025, 3, 28))
    assert (str(value.total), value.tip) == ("1323.00", None)
    assert value.items[1] == Item(description="Posters", quantity=30, unit_price=Decimal(14))
    assert (answer.basis, answer.fields["tip"].basis, server.requests) == (
        "quoted",
        "not_found",
        [],
    )
    (source,) = answer.fields["total"].sources
    assert (source.page, source.quote) == (1, "Total $1,323.00")
    assert answer.fields["items.2.quantity"].sources[0].quote == "120"
    assert agent.ask(invoice, "List the items.", output=list[Item]).value == value.items


@pytest.mark.weights  # the reranker
def test_fields_are_found_deep_in_a_document_and_none_is_invented(tiny, examples):
    server, agent = tiny
    answer = agent.ask(examples / "lease.pdf", "Extract the terms.", output=Lease)
    assert answer.value == Lease(
        landlord="Alder Court Properties LLC",
        start_date=date(2025, 6, 1),
        security_deposit=2450,
        pet_fee=None,
    )
    assert (answer.fields["security_deposit"].sources[0].page, server.requests) == (7, [])


@pytest.mark.weights
def test_a_photo_is_an_empty_receipt(tiny, examples):
    server, agent = tiny
    answer = agent.ask(examples / "chelsea.png", "Read this receipt.", output=Invoice)
    assert (answer.value, answer.basis, server.requests) == (Invoice(), "not_found", [])


def test_only_a_judgment_is_left_to_the_model(tiny, invoice):
    server, agent = tiny
    fields = {"total": {"type": "number"}, "category": {"enum": ["food", "printing"]}}
    answer = agent.ask(invoice, "Read it.", output={"type": "object", "properties": fields})
    assert answer.value == {"total": 1323, "category": "printing"}
    assert all("What is the category?" in text_of(body) for body in server.requests)
    assert [field.basis for field in answer.fields.values()] == ["quoted", "unchecked"]


def test_a_question_about_one_item_is_not_answered_with_a_quoted_total(tiny, invoice):
    fields = {"amount": {"type": "number"}, "vendor": {"type": "string"}}
    answer = tiny[1].ask(invoice, "What did the posters cost?", output={"properties": fields})
    assert answer.fields["amount"].basis == "unchecked"


def test_an_ambiguous_date_is_in_doubt(tiny):
    page = text_pdf("Invoice date: 03/04/2024")
    answer = tiny[1].ask(page, "Read this invoice.", output=Invoice)
    assert answer.fields["invoice_date"].explanation == "03/04/2024 may be 2024-04-03 or 2024-03-04"
    told = tiny[1].ask(page, "Read this invoice. Dates are MM/DD/YYYY.", output=Invoice)
    assert (told.value.invoice_date, told.basis) == (date(2024, 3, 4), "quoted")


RIGHT = {
    "vendor": "Larkspur Printing LLC",
    "invoice_date": "2025-03-28",
    "total": 1323,
    "items": [
        {"description": "Business cards", "quantity": 4, "unit_price": 22.5},
        {"description": "Posters", "quantity": 30, "unit_price": 14},
        {"description": "Catalogues", "quantity": 120, "unit_price": 5.75},
    ],
}


@pytest.mark.parametrize(
    ("change", "doubts"),
    [
        ({}, {}),
        ({"total": 1200}, {"total": "The page has $1,323.00"}),
        ({"total": None}, {"total": "The page has $1,323.00"}),
        ({"invoice_date": "2025-04-27"}, {"invoice_date": "The page has March 28, 2025"}),
        ({"tip": 5}, {"tip": "It is not in the text that was read"}),
        ({"tip": 123}, {"tip": "It is printed, but not under that name"}),
        ({"items": RIGHT["items"][1:]}, {"items": "The page has 3 of them"}),
        (
            {"items": [*RIGHT["items"][:2], RIGHT["items"][2] | {"quantity": 12}]},
            {"items.2.quantity": "The page has 120"},
        ),
    ],
)
def test_a_capable_models_values_are_checked(provider, agent_for, invoice, change, doubts):
    server = provider(f"<answer>{json.dumps(RIGHT | change)}</answer>")
    answer = agent_for(server, tools=["ocr"]).ask(invoice, "Read this invoice.", output=Invoice)
    unchecked = {path: f.explanation for path, f in answer.fields.items() if f.basis == "unchecked"}
    assert (unchecked, answer.value) == (doubts, Invoice(**RIGHT | change))
    assert answer.basis == ("unchecked" if doubts else "quoted")


def test_values_are_checked_after_a_repair_but_not_in_a_baseline(provider, agent_for, invoice):
    server = provider("It is an invoice.", json.dumps(RIGHT))
    repaired = agent_for(server, tools=["ocr"]).ask(invoice, "Read it.", output=Invoice)
    direct = agent_for(server, tools=["ocr"], strategy="direct").ask(
        invoice, "Read it.", output=Invoice
    )
    assert (repaired.basis, direct.basis) == ("quoted", "unchecked")
