import pytest

from openvlharness.documents.currencies import find_currency, matching_currency
from tests.support.receipts import printed


def currency(header, total="$12.00", footer=""):
    text = f"Corner Shop\n{header}\nCanada Dry|2.00\nChile|10.00\nTotal|{total}\n{footer}"
    return find_currency(printed(text).lines)


@pytest.mark.parametrize(
    ("header", "total", "code"),
    [
        ("412 W Main St, Austin, TX 78701", "$12.00", "USD"),
        ("PORTLAND OR 97201-1234", "$12.00", "USD"),
        ("Boise,ID83702", "$12.00", "USD"),
        ("Santa Fe, New Mexico\nUnited States", "$12.00", "USD"),
        ("Toronto, ON M5V 2T6", "$12.00", "CAD"),
        ("Perth WA 6000", "$12.00", "AUD"),
        ("ABN 51 824 753 556", "$12.00", "AUD"),
        ("Queen Street, Auckland 1010", "$12.00", "NZD"),
        ("10 Bayfront Ave, Singapore 018956", "$12.00", "SGD"),
        ("Karl Johans gate 1, Oslo, Norge", "12,00 kr", "NOK"),
        ("GSTIN 29ABCDE1234F1Z5", "Rs. 12.00", "INR"),
        ("Shibuya, Tokyo, Japan", "¥1200", "JPY"),
        ("", "£12.00", "GBP"),
        ("", "12,00 €", "EUR"),
        ("Austin, TX 78701", "12,00 €", "EUR"),
    ],
)
def test_the_country_says_which_currency_a_symbol_is(header, total, code):
    found = currency(header, total)
    assert (found.text, found.basis) == (code, "quoted")


def test_both_the_amount_and_the_address_are_cited():
    quotes = [source.quote for source in currency("Austin, TX 78701").sources]
    assert quotes == ["Total $12.00", "Austin, TX 78701"]


@pytest.mark.parametrize(
    ("total", "footer"),
    [
        ("$12.00 USD", ""),
        ("USD $12.00", ""),
        ("US$12.00", ""),
        ("$12.00", "All amounts are in US dollars."),
        ("$12.00", "Currency:|USD"),
        ("12.00", "Prices in USD"),
        ("USD 12.00", "Payment|$12.00\nBalance due|$0.00"),
        ("$12.00", "Please pay in US dollars"),
        ("$12.00", "Payable in US funds"),
        ("$12.00", "This invoice is in USD"),
        ("$12.00", "All prices are USD"),
        ("$12.00", "Item|Amount USD"),
        ("$12.00", "Balance (USD)"),
        ("$12.00", "Amount due (USD)|$12.00"),
    ],
)
def test_a_printed_code_comes_before_the_country(total, footer):
    found = currency("Toronto, ON M5V 2T6", total, footer)
    assert (found.text, found.basis) == ("USD", "quoted")


@pytest.mark.parametrize(
    ("header", "footer", "text", "reason"),
    [
        ("", "", "$", "Several currencies are written $"),
        ("Santa Fe, New Mexico", "Trans ID 48213", "$", "Several currencies are written $"),
        ("Toronto, ON M5V 2T6\nBill to:\nAustin, TX 78701", "", "$", "may be CAD or USD"),
        ("Bill to:\nAustin, TX 78701", "", "USD", "may not be the issuer's"),
        ("Guest: Ann Lee\nAustin, TX 78701", "", "USD", "may not be the issuer's"),
        ("Shipping Address\nToronto, ON M5V 2T6", "", "CAD", "may not be the issuer's"),
        ("", "Country of origin|Taiwan", "TWD", "may not be the issuer's"),
        ("Approval OK 48213\nTicket de 12345", "Canada GST/HST", "$", "Several currencies"),
        ("", "Card charged|US$8.75", "$", "not as the total's"),
        ("Toronto, ON M5V 2T6", "We accept payment in US dollars", "$", "may be CAD or USD"),
        ("Toronto, ON M5V 2T6", "Total in USD|$8.75", "$", "may be CAD or USD"),
        ("Sydney NSW 2000", "Card currency: USD", "$", "may be AUD or USD"),
        ("Austin, TX 78701", "Total CAD services|$12.00", "$", "may be CAD or USD"),
        ("Flight to Toronto, Canada", "", "CAD", "may not be the issuer's"),
        ("Invoice 1042\nAcme\nAustin, TX 78701", "", "USD", "may not be the issuer's"),
        ("", "Total USD|$8.75", "$", "not as the total's"),
        ("", "GST amount (AUD)|$1.10", "$", "not as the total's"),
        ("Toronto, ON M5V 2T6", "Also payable in USD", "$", "may be CAD or USD"),
        ("Toronto, ON M5V 2T6", "Wires cost a fee of USD 15.00", "$", "may be CAD or USD"),
        ("Austin, TX 78701", "Fee|$1.00\nCharged|11,00 €", "USD", "€ is printed too"),
    ],
)
def test_a_currency_that_the_page_leaves_open_needs_a_check(header, footer, text, reason):
    found = currency(header, footer=footer)
    assert (found.text, found.basis) == (text, "unchecked")
    assert reason in found.explanation


@pytest.mark.parametrize(
    ("found", "options", "expected"),
    [
        ("USD", ["$", "€"], "$"),
        ("EUR", ["dollars", "euros"], "euros"),
        ("USD", ["$", "USD"], "USD"),
        ("$", ["USD", "EUR"], "USD"),
        ("$", ["USD", "CAD"], "$"),
        ("GBP", [], "GBP"),
    ],
)
def test_a_currency_is_spelled_as_the_choices_are(found, options, expected):
    assert matching_currency(found, options) == expected
