"""Questions about whole documents, with the real reranker and no language model."""

import pytest

from openvlharness import InputError, Transcript
from openvlharness.trajectory.events import ProgressUpdated, events_of_type
from tests.support.documents import CONTRACT, MANUAL, write_pdf
from tests.support.images import draw_squares, pdf_bytes
from tests.support.providers import call_reply, request_images, text_of

pytestmark = pytest.mark.weights

TINY = {"calls_tools": False, "routing": "embeddings", "evidence_with_image": False, "brief": True}
DEPOSIT = "How much is the security deposit?"


def filler(count):
    return [f"Section {n} is reserved for the use of the parties." for n in range(1, count + 1)]


@pytest.fixture
def server(provider):
    return provider("It is about a job")


@pytest.fixture
def ask(server, agent_for, tmp_path):
    agent = agent_for(server, entry={"profile": TINY}, tools=["ocr"])
    return lambda pages, question: agent.ask(write_pdf(tmp_path / "a.pdf", pages), question)


def test_the_last_of_many_pages_is_quoted_without_the_model(ask, server):
    sentence = "The security deposit is 2,450 euros."
    answer = ask([*filler(199), sentence], DEPOSIT)
    assert (answer.text, answer.basis, server.requests) == ("2,450 euros", "quoted", [])
    (source,) = answer.sources
    assert (source.page, source.quote) == (200, sentence)
    assert source.box == pytest.approx((200, 145, 682, 180), abs=5)  # by Helvetica's widths


@pytest.mark.parametrize(
    ("question", "text", "basis", "page"),
    [
        ("How many pages does this document have?", "4", "measured", None),
        ("Does the contract mention a pension?", "Yes", "measured", 2),
        ("Which page talks about confidentiality?", "4", "measured", 4),
        ("How many times is probation mentioned?", "3", "measured", 1),
        ("Is overtime paid?", "No", "quoted", 2),
        ("How much do I earn?", "£68,500", "unchecked", 2),
    ],
)
def test_code_answers_from_the_text(ask, server, question, text, basis, page):
    answer = ask(CONTRACT, question)
    assert (answer.text, answer.basis, answer.sources[0].page) == (text, basis, page)
    assert not server.requests


def test_what_is_absent_is_not_found(ask):
    answer = ask(CONTRACT, "What is the relocation allowance?")
    assert (answer.status, answer.basis) == ("no_answer", "not_found")
    assert "'relocation'" in answer.error
    answer = ask(CONTRACT, "Does the document mention Tesla?")
    assert (answer.text, answer.basis) == ("No", "measured")


def test_a_paraphrase_is_not_called_absent(ask):
    pages = [*filler(30), "An animal may be kept for a charge of $30 a month."]
    for question in ("What is the pet fee?", "Does the lease mention pets?"):
        answer = ask(pages, question)
        assert "$30" in answer.text
        assert (answer.basis, answer.sources[0].page) == ("unchecked", 31)


@pytest.mark.parametrize("step", [1, -1])
def test_a_regional_word_finds_its_counterpart(ask, step):
    asked, printed = ["excess", "deductible"][::step]
    policy = f"The new premium is $1,185 per year. You pay the {printed} of $500 on each claim."
    answer = ask([policy], f"What is the {asked}?")
    assert (answer.basis, printed in answer.sources[0].quote) == ("unchecked", True)


@pytest.mark.parametrize(
    "lease",
    [
        "The rent is $1,400. The security deposit is $2,100. Pets are not allowed.",
        "Tenant: Bo Li\nMonthly rent: $1,400\nSecurity deposit: $2,100\nLate fee: $50",
    ],
    ids=["sentences", "fields"],
)
@pytest.mark.parametrize("question", ["What is the pet deposit?", "How much is the key deposit?"])
def test_another_kind_of_the_same_thing_is_no_answer(ask, server, lease, question):
    answer = ask([lease], question)
    assert answer.basis == "not_found" or answer.text == "Not found in the text"
    assert not server.requests


def test_without_a_value_the_passage_is_given(ask):
    answer = ask(MANUAL, "How do I reset it?")
    assert answer.text.startswith('"To restore the factory settings, unplug the machine')
    assert (answer.text.endswith("(page 3)"), answer.basis) == (True, "unchecked")


@pytest.mark.parametrize("line", ["The security deposit is ${}.", "Security deposit: ${}"])
def test_pages_that_disagree_give_no_quoted_value(ask, line):
    pages = [*[line.format(900)] * 5, *filler(3), line.format(950)]
    assert ask(pages, DEPOSIT).basis == "unchecked"
    answer = ask(pages, "How much is the security deposit on the last page?")
    assert (answer.text, answer.basis) == ("$950", "quoted")


@pytest.mark.parametrize("line", ["The cleaning fee is $60.", "Cleaning fee: $60"])
def test_an_amendment_on_a_far_page_changes_a_value(ask, line):
    others = ["The cleaning fee is paid to the caretaker."] * 4
    amendment = "Since March 2024, the price of cleaning is reduced to $45."
    answer = ask([line, *others, *filler(20), amendment], "What is the cleaning fee?")
    assert (answer.text, answer.basis) == ("$45", "unchecked")
    assert [source.page for source in answer.sources[:2]] == [26, 1]


@pytest.mark.parametrize(
    ("question", "sentence"),
    [
        ("Does it mention an elevator?", "All floors can be reached by lift."),
        ("Does it mention remote work?", "Clerks may work from home on Fridays."),
        ("What is the holiday entitlement?", "Clerks receive 25 days of annual leave."),
    ],
)
def test_a_sentence_that_is_close_in_meaning_is_shown(ask, question, sentence):
    pages = [*filler(8), f"The uniform allowance is $90. {sentence}"]
    answer = ask(pages, question)
    assert (answer.basis, answer.sources[0].quote) == ("unchecked", sentence)
    assert sentence in answer.text
    assert ask(pages, "What is the wifi password?").basis == "not_found"


def test_a_page_is_found_by_its_printed_number(ask):
    body = [f"{text}\n{number}" for number, text in enumerate(filler(8), 1)]
    body[4] = "The door code is 7419.\n5"
    answer = ask(["Cover", "Contents", *body], "What is the door code on page 5?")
    assert (answer.text, answer.sources[0].page) == ("7419", 7)


def test_a_summary_goes_to_the_model_with_one_page(ask, server):
    answer = ask(CONTRACT, "What is this document about?")
    assert (answer.text, answer.basis, answer.sources[0].page) == (
        "It is about a job",
        "unchecked",
        1,
    )
    assert len(request_images(server.requests[0])) == 1


def test_every_page_of_a_scan_is_read_with_progress(server, agent_for, monkeypatch):
    class LastPageReader:
        async def read(self, image, context):
            is_last = image.original.origin.page == 70
            return Transcript(image, "Signed by Ana Ruiz." if is_last else "This is reserved.")

    monkeypatch.setattr("openvlharness.backends.document_search.PROGRESS_INTERVAL_SECONDS", -1)
    backends = {"ocr": LastPageReader()}
    agent = agent_for(server, entry={"profile": TINY}, tools=["ocr"], backends=backends)
    scan = pdf_bytes([draw_squares((100, 100), red=[(0, 0, 9, 9 + n)]) for n in range(70)])
    answer = agent.ask(scan, "Who signed it?")
    assert (answer.text, answer.basis, answer.sources[0].page) == ("Ana Ruiz", "quoted", 70)
    progress = [each for each in events_of_type(answer.events, ProgressUpdated) if each.total == 70]
    assert (progress[-1].done, progress[-1].unit) == (70, "pages")


def test_a_folder_is_searched(server, agent_for, tmp_path):
    (folder := tmp_path / "papers").mkdir()
    agent = agent_for(server, entry={"profile": TINY}, tools=["ocr"])
    with pytest.raises(InputError, match="holds no images"):
        agent.ask(folder, DEPOSIT)
    write_pdf(folder / "job.pdf", CONTRACT)
    write_pdf(folder / "machine.pdf", MANUAL)
    (folder / "notes.docx").write_text("The deposit")
    answer = agent.ask(folder, "How long is the warranty?")
    assert (answer.text, answer.sources[0].file) == ("2-year", str(folder / "machine.pdf"))
    assert "notes.docx" in answer.degradations[0].text
    assert agent.ask(folder, "Which file mentions Bristol?").text == "job.pdf"


def test_a_question_that_names_a_pdf_is_about_it_alone(server, agent_for, tmp_path):
    agent = agent_for(server, entry={"profile": TINY}, tools=["ocr"])
    files = [write_pdf(tmp_path / f"{n}.pdf", [f"Security deposit: ${n}"]) for n in (900, 950)]
    answer = agent.ask(files, "How much is the security deposit in 950.pdf?")
    assert (answer.text, answer.basis) == ("$950", "quoted")


def test_a_capable_model_can_search(provider, agent_for, tmp_path):
    search = call_reply("Document_Search_Tool", query="notice to end the employment")
    server = provider(search, "<answer>three months</answer>")
    agent_for(server, tools=["ocr"]).ask(write_pdf(tmp_path / "a.pdf", CONTRACT), "Notice?")
    result = next(m for m in server.requests[1]["messages"] if m["role"] == "tool")["content"]
    assert result.startswith("Searched 4 pages.\n\na.pdf, page 3 (input_image_3):")
    assert "three months" in text_of(server.requests[1])


def test_one_files_field_is_not_quoted_as_the_sum_over_several(server, agent_for, examples):
    agent = agent_for(server, entry={"profile": TINY}, tools=["ocr"])
    answer = agent.ask(examples / "receipts", "What is the sum of the totals?")
    assert (answer.text, answer.basis) == ("$1403.33", "unchecked")
    assert "in hardware.png: The subtotal 21.60" in answer.explanation
    answer = agent.ask(examples / "receipts", "What is the total?")
    assert (answer.basis, "may say otherwise" in answer.explanation) == ("unchecked", True)


def test_a_superlative_is_no_missing_label(server, agent_for, examples):
    agent = agent_for(server, entry={"profile": TINY}, tools=["ocr"])
    answer = agent.ask(examples / "receipts" / "grocery.png", "What is the cheapest item?")
    assert answer.basis != "not_found"
