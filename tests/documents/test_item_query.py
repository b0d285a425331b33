"""Questions about the line items of a receipt."""

import pytest

from openvlharness.documents.item_query import ItemQuery, ReceiptItems
from tests.support.receipts import printed

TILL = """
    Corner Mart
    Oat milk|2.10
    Lemons
    4 @ 0.30|1.20
    Tea 2 3.00|6.00
    Cheese|4.50
    Member saving|-0.50
    Cider|7.25
    Void|-7.25
    3 Bagel|5.40
    Total|18.70
"""


def ask(question, text=TILL):
    return ReceiptItems(printed(text)).answer(ItemQuery.parse(question))


@pytest.mark.parametrize(
    ("question", "text", "basis"),
    [
        ("How much was the tea?", "6.00", "quoted"),
        ("How much was the milk?", "2.10", "unchecked"),
        ("How much was the cheese?", "4.50", "unchecked"),
        ("How much was the cider?", "0", "unchecked"),
        ("Did we buy cider?", "No", "unchecked"),
        ("Is there any tea on this receipt?", "Yes", "quoted"),
        ("How many teas were ordered?", "2", "quoted"),
        ("How many lemons did I buy?", "4", "unchecked"),
        ("How many bagels?", "3", "unchecked"),
        ("How much is one bagel?", "1.80", "unchecked"),
        ("What did a lemon cost?", "0.30", "unchecked"),
        ("What is the most expensive item?", "Tea", "unchecked"),  # one cheese costs more
        ("What did I buy?", "Oat milk, Lemons, Tea, Cheese, Bagel", "unchecked"),
    ],
)
def test_a_tills_lines(question, text, basis):
    answer = ask(question)
    assert (answer.text, answer.basis) == (text, basis)


def test_lines_that_add_up_give_checked_lists_and_extremes():
    till = "Corner Mart\nSoap|2.00\nRice|5.00\nTotal|7.00"
    questions = "What was bought?", "Which item was the cheapest?"
    found = [ask(question, till) for question in questions]
    assert [(a.text, a.basis) for a in found] == [("Soap, Rice", "quoted"), ("Soap", "measured")]
    assert {ask(q, till.replace("7.00", "9.00")).basis for q in questions} == {"unchecked"}


def test_one_of_two_equal_lines_may_be_cancelled():
    till = "Corner Mart\nRice|5.00\nRice|5.00\nRice|-5.00\nTotal|5.00"
    assert ask("How much was the rice?", till).text == "5.00"
    assert ask("How many rice did I buy?", till).text == "1"


def test_an_old_balance_and_an_uncharged_line_are_no_purchases():
    bill = "Kite LLC\nPrevious balance|90.00\nRepair|50.00\nPump|0.00\nTotal|140.00"
    assert ask("What is the most expensive item?", bill).text == "Repair"
    assert ask("Did I buy a pump?", bill).text == "No"


def test_only_a_purchase_can_be_unlisted():
    items = ReceiptItems(printed(TILL))
    questions = "Did I buy soap?", "Is there a logo?", "How much was the saving?"
    assert [items.is_unlisted(ItemQuery.parse(q)) for q in questions] == [True, False, False]
    assert items.answer_unlisted(ItemQuery.parse(questions[0]), {}).text == "No"


@pytest.mark.parametrize("question", ["How much is left to pay?", "Who sold the tea?", "How many?"])
def test_other_questions_are_declined(question):
    assert ItemQuery.parse(question) is None
