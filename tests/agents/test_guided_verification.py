"""A figure that the model miscopies from the transcript is corrected to the printed one."""

import pytest

from openvlharness import Context, Transcript
from openvlharness.agents.guided.verification import correct_figures
from openvlharness.agents.strategy import ConversationState
from openvlharness.models.types import ChatMessage, ModelProfile, ModelReply
from tests.support.images import draw_red_blue_halves

STATEMENT = """Account 55021
Issued 27/08/2021
Opening balance 1 480,25 €
Fee 12.00-
Interest (3.75)
Deposit 90.00
Withdrawal -90.00
Assets $2.6 million
Freezer -18°C
Closing balance
£61.40 CR"""


class StubReader:
    async def read(self, image, context):
        return Transcript(image, STATEMENT)


def correct(question, reply, *, brief=False):
    state = ConversationState(None, None, Context(), profile=ModelProfile(brief=brief))
    message = ChatMessage("assistant", (reply,))
    return correct_figures(ModelReply(message), STATEMENT, question, state).text


@pytest.mark.parametrize(
    ("question", "reply", "corrected"),
    [
        ("What is the fee?", "The fee is 12.00", "The fee is -12.00"),
        ("What is the interest?", "3.75", "-3.75"),
        ("What is the closing balance?", "It is £61.40", "It is £61.40 CR"),
        ("What is the withdrawal?", "90.00", "-90.00"),
        ("What is the deposit?", "-90.00", "90.00"),
        ("What is the opening balance?", "480,25 €", "1 480,25 €"),
        ("What is the opening balance?", "$1,480.25", "1 480,25 €"),
        ("What are the assets?", "$2.6", "$2.6 million"),
        ("What does the freezer show?", "18°C", "-18°C"),
        ("Give the deposit and the fee.", "Deposit 90.00, fee 12.00", "Deposit 90.00, fee -12.00"),
    ],
)
def test_a_miscopied_figure_is_corrected(question, reply, corrected):
    assert correct(question, reply) == corrected


@pytest.mark.parametrize(
    ("question", "reply"),
    [
        ("What is the deposit?", "90.00"),
        ("What are the assets?", "2,600,000"),
        ("What is the opening balance?", "1480.25"),
        ("What is the sum of the fee and the interest?", "15.75"),
        ("How much was deducted as a fee?", "12.00"),
        ("How many lines are there?", "12"),
        ("What does the freezer show in °F?", "-0.4°F"),
        ("What is the account?", "55027"),
        ("What are the assets?", "-$2.6 million"),
    ],
)
def test_any_other_figure_stays(question, reply):
    assert correct(question, reply) == reply


def test_only_a_tiny_model_loses_to_the_transcript_by_one_digit():
    assert correct("What is the account?", "55027", brief=True) == "55021"
    assert correct("When was it issued?", "On 21/08/2027", brief=True) == "On 27/08/2021"


@pytest.mark.parametrize("writes_json", [False, True])
def test_a_typed_answer_gets_the_printed_sign(provider, agent_for, writes_json):
    entry = {"profile": {"calls_tools": False, "writes_json": writes_json}}
    server = provider("read", "12.0")
    agent = agent_for(server, entry=entry, tools=["ocr"], backends={"ocr": StubReader()})
    assert agent.ask(draw_red_blue_halves(), "What is the fee?", output=float).value == -12
