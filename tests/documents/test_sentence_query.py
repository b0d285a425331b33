"""A value is quoted only if its sentence ties it to the whole question."""

import pytest

from openvlharness.documents.page_numbers import (
    named_page_numbers,
    named_page_positions,
    printed_page_numbers,
)
from openvlharness.documents.passages import bm25_scores, query_terms, search_terms, split_passages
from openvlharness.documents.sentence_query import answer_from_quotes, guess_value
from openvlharness.documents.sentences import plain_sentences
from openvlharness.trajectory.sources import Source


def solve(question, text):
    return answer_from_quotes(question, plain_sentences(text, Source("a.pdf", page=3)))


@pytest.mark.parametrize(
    ("question", "text", "value"),
    [
        ("How much is the deposit?", "The security deposit is 2,450 euros.", "2,450 euros"),
        ("security deposit", "The tenant pays a security deposit of $900 on signing.", "$900"),
        ("How much is the rent?", "The rent is $900 and the deposit is $1,800.", "$900"),
        ("What is the monthly rent?", "The rent is $900 per month.", "$900 per month"),
        ("What is the late fee?", "If you pay late, a late charge of $29 applies.", "$29"),
        ("What is the fine?", "Parking there carries a $75 fine.", "$75"),
        ("What is the interest rate?", "Arrears bear interest of 2% a month.", "2% a month"),
        ("What is the interest rate?", "Debts bear interest of 9% per year.", "9% per year"),
        ("What is the commission rate?", "Commission is charged at 12%.", "12%"),
        ("What is the limit?", "The limit is up to 20 kg.", "up to 20 kg"),
        (
            "What is the notice period?",
            "Give thirty (30) days' written notice.",
            "thirty (30) days",
        ),
        ("How long does the warranty last?", "The guarantee runs for 24 months.", "24 months"),
        (
            "When does the lease end?",
            "The lease starts on 1 May 2025 and ends on 30 April 2026.",
            "30 April 2026",
        ),
        (
            "When does the lease begin?",
            "The lease starts on 1 May 2025 and ends on 30 April 2026.",
            "1 May 2025",
        ),
        (
            "When is rent due?",
            "Rent is due on the first day of each month.",
            "the first day of each month",
        ),
        ("What time is checkout?", "Checkout is at 11 am.", "11 am"),
        ("In what year was the mill built?", "The mill was built on 4 June 1871.", "1871"),
        ("How many seats does the hall have?", "The hall has 240 seats and 3 exits.", "240"),
        (
            "Who is the landlord?",
            'It is let by Ana Ruiz (the "Landlord") to Bo Li (the "Tenant").',
            "Ana Ruiz",
        ),
        ("Who is the agent?", "The agent is Bo Li. The agent may change the locks.", "Bo Li"),
        ("Who signed it?", "Signed by Dr. Helen Okafor.", "Dr. Helen Okafor"),
        ("What is the door code?", "The door code is 7419.", "7419"),
        ("What is the claim number?", "Your claim number is CL-48213.", "CL-48213"),
        ("Which RFC defines the key words?", "The key words are defined in RFC 2119.", "RFC 2119"),
        (
            "What is the premium?",
            "Last year the premium was $1,120. The premium is $1,185.",
            "$1,185",
        ),
        ("Are pets allowed?", "Pets are not permitted.", "No"),
        ("Can I smoke?", "Smoking is prohibited.", "No"),
        ("Is the tray dishwasher safe?", "The tray is dishwasher safe.", "Yes"),
    ],
)
def test_a_tied_value_is_quoted(question, text, value):
    answer = solve(question, text)
    assert (answer.text, answer.basis, answer.sources[0].page) == (value, "quoted", 3)
    assert answer.sources[0].quote in text


@pytest.mark.parametrize(
    ("question", "text"),
    [
        ("What is the pet fee?", "The late fee is $50."),
        ("How much is the deposit?", "The interest on the deposit is $12."),
        ("How much is the deposit?", "The pet deposit is $300. The security deposit is $900."),
        ("How much is the deposit?", "The deposit is not $500."),
        ("How much is the deposit?", "The deposit is $500 for students."),
        ("How much is the deposit?", "The deposit is $500 or two weeks' rent."),
        ("How much is the deposit?", "Add $50 to the deposit."),
        ("How much is the deposit?", "If there is a dog, the deposit is $500."),
        ("How much is the deposit?", "For example, the deposit is $500."),
        ("How much is the rent?", "The rent increased to $900."),
        ("How much is the rent?", "The rent is $50 higher."),
        ("How much is the rent increase?", "The rent is $900."),
        ("How much is the rent in 2027?", "The rent is $900."),
        ("How much is the rent per year?", "The rent is $900 per month."),
        ("How much are the rent and the deposit?", "The rent is $900 and the deposit is $1,800."),
        ("What is the notice period?", "During probation the notice period is one week."),
        ("What is the notice period?", "The notice period is one week during probation."),
        ("What is the interest rate?", "The account earned interest of $12."),
        ("How long is the loan?", "The loan is 4% per month."),
        ("What is the interest rate?", "Tax on the interest is 20%."),
        ("What is the deposit?", "The deposit is refundable."),
        ("When does the lease end?", "The lease starts on 1 May 2025 and ends with notice."),
        ("When was the lease signed?", "The lease, signed by Ana, starts on 1 May 2025."),
        ("Who is the landlord?", "The landlord of Elm House may enter."),
        ("Are pets allowed?", "Pets are not allowed in the pool."),
        ("Are pets allowed?", "Pets are allowed. Pets over 20 kg are not allowed."),
        ("Does the tenant pay the landlord?", "The landlord pays the tenant."),
    ],
)
def test_any_other_value_is_not_quoted(question, text):
    answer = solve(question, text)
    assert answer is None or answer.basis == "unchecked"


@pytest.mark.parametrize(
    ("question", "text", "value"),
    [
        ("How much is the pet deposit?", "A refundable security deposit of $900 is due.", None),
        ("How long is the notice period?", "The probation period lasts six months.", None),
        ("How much is the fee for pets?", "The fee for a lost key is $40.", None),
        ("How much is the pet fee?", "The fee for a lost key is $40.", None),
        ("How much is the fee for pets?", "A pet fee of $40 applies.", "$40"),
        ("How much is the securty deposit?", "The security deposit is $900.", "$900"),
        ("How much is the full deposit?", "The security deposit is $900.", "$900"),
        ("How much is the base rent?", "The tenant pays rent of $900.", "$900"),
    ],
)
def test_no_value_is_guessed_from_a_sentence_about_another_thing(question, text, value):
    answer = guess_value(question, plain_sentences(text, Source("a.pdf"))[0])
    assert (answer and answer.text) == value


@pytest.mark.parametrize(
    ("more", "basis"),
    [
        ("This fee was abolished in January 2025.", "unchecked"),
        ("Since May, it no longer applies.", "unchecked"),
        ("Bikes are free. The parking fee has been waived for staff.", "unchecked"),
        ("The gym fee was abolished in January 2025.", "quoted"),
        ("It is taken from your pay.", "quoted"),
    ],
)
def test_a_value_that_another_sentence_withdraws_is_not_quoted(more, basis):
    sentences = plain_sentences(f"The parking fee is $40. {more}", Source("a.pdf"))
    answer = answer_from_quotes("What is the parking fee?", sentences)
    assert (answer.text, answer.basis) == ("$40", basis)


@pytest.mark.parametrize(
    ("more", "text", "basis"),
    [
        ("It is now $45.", "$45", "unchecked"),
        ("Sorry, make that $45.", "$45", "unchecked"),
        ("Bikes are free. The parking fee is now $45.", "$45", "unchecked"),
        (
            "Bikes are free. From 1 May 2024 the price of parking goes up to $45.",
            "$45",
            "unchecked",
        ),
        ("The parking fee was raised from $40 to $45.", "$45", "unchecked"),
        ("It rose to $45. In 2024 the parking fee was cut to $42.", "$42", "unchecked"),
        ("For students, the parking fee is reduced to $20.", "$40", "unchecked"),
        ("In 2019, the parking fee rose to $35.", "$40", "unchecked"),
        ("It rises by $5.", "$40", "unchecked"),
        ("It rises to $45 if you pay late.", "$40", "unchecked"),
        ("It falls to $20 for students.", "$40", "unchecked"),
        ("In 2099 the parking fee rises to $45.", "$40", "unchecked"),
        ("A rise to $45 in the parking fee was rejected.", "$40", "unchecked"),
        ("The parking fine rises to $75.", "$40", "unchecked"),
        ("It excludes the key deposit, which is now $75.", "$40", "unchecked"),
        ("From 1 March 2025 the tenant pays $45.", "$40", "unchecked"),
        ("New members pay $10 for a key.", "$40", "quoted"),
        ("The gym fee rises to $45.", "$40", "quoted"),
        ("Parking moves to level 2.", "$40", "quoted"),
        ("Parking on the lawn carries a $75 fine.", "$40", "quoted"),
        ("Bikes cost $5. That rises to $6.", "$40", "quoted"),
    ],
)
def test_a_later_change_replaces_a_value_or_puts_it_in_doubt(more, text, basis):
    answer = solve("What is the parking fee?", f"The parking fee is $40. {more}")
    assert (answer.text, answer.basis) == (text, basis)


def test_a_share_is_no_rate():
    assert solve("What is the interest rate?", "She has an interest of 25% in the firm.") is None


@pytest.mark.parametrize(
    ("question", "text", "value"),
    [
        ("What is the rent?", "Previously the rent was $800. It is now $900.", "$900"),
        ("What is the rent?", "The rent was $800 but is now $900.", "$900"),
        ("What is the rent?", "In 2019 the rent rose to $800. The rent is $900.", "$900"),
        ("What is the rent?", "The rent is $900 and the deposit is now $1,800.", "$900"),
        ("What was the rent?", "The rent was $800. It is now $900.", "$800"),
        ("Who is the agent?", "The agent is Bo Li. The new agent is Ana Ruiz.", "Ana Ruiz"),
        ("When is the fair?", "The fair is on 3 May. It was moved to 10 May.", "10 May"),
    ],
)
def test_the_value_is_that_of_the_time_asked_about(question, text, value):
    assert solve(question, text).text == value


def test_speech_is_quoted_with_its_time():
    said = plain_sentences("The meeting starts at 3 pm.", Source("talk.mp4", time=2.5))
    answer = answer_from_quotes("When does the meeting start?", said)
    assert (answer.text, answer.sources[0].time) == ("3 pm", 2.5)


@pytest.mark.parametrize(
    ("query", "texts"),
    [
        ("terminating leases", ["The garden", "To cancel the lease"]),
        ("поставщика", ["Итого к оплате", "Поставщик: ООО Север"]),
        ("押金", ["每月租金三千元", "租客支付押金五千元"]),
        ("resume", ["Cover letter", "Résumé of Ana"]),
        ("maintenance", ["Main entrance", "Yearly mainte-\nnance"]),
    ],
)
def test_keywords_match_in_any_script_and_form(query, texts):
    unrelated, related = bm25_scores(query_terms(query), [search_terms(text) for text in texts])
    assert related > unrelated == 0


@pytest.mark.parametrize("length", [1, 100, 101, 275])
def test_passages_cover_every_word(length):
    words = [str(number) for number in range(length)]
    passages = split_passages(" ".join(words))
    assert {term for passage in passages for term in passage.terms} == set(words)


def test_page_references_and_printed_numbers_are_read():
    assert named_page_numbers("Compare pages 2-4 and 9 with p. 12, in 2021") == [2, 3, 4, 9, 12]
    assert named_page_positions("Is the logo on the cover, or on the last page?", 8) == [1, 8]
    assert printed_page_numbers("Terms\nThe rent is 900 euros.\nPage 7 of 12") == [7]


@pytest.mark.parametrize("kind", ["Late", "Default", "Late payment"])
def test_interest_on_arrears_is_not_quoted_as_the_interest_rate(kind):
    text = f"{kind} interest of 4% applies."
    assert solve("What is the interest rate?", text).basis == "unchecked"
    asked = solve(f"What is the {kind.lower()} interest rate?", text)
    assert (asked.text, asked.basis) == ("4%", "quoted")
