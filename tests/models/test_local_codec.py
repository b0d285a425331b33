"""Messages for templates that lack a system role, tools, or images in tool results."""

from PIL import Image as PIL

from openvlharness.media.decode import image_from_pil
from openvlharness.media.pixel_cache import PixelCache
from openvlharness.models.local.checkpoint import ChatTemplate
from openvlharness.models.local.codec import SpecialTokenEscaper, to_chat_input
from openvlharness.models.types import ChatMessage, ImagePart, ModelRequest
from openvlharness.trajectory.events import ToolCall
from tests.support.tiny_qwen import TEMPLATE

PARTS_ONLY = """{# no tools #}{% for m in messages %}{{ m.role }}:
{% generation %}{% for part in m.content %}{{ part.text }}{% endfor %}{% endgeneration %}
{% endfor %}"""
PRINTS_RESULTS = """{{ tools | tojson }}{% for m in messages %}{{ m.content }}
{% for c in m.tool_calls %}<tool_call>{{ c.function | tojson }}</tool_call>{% endfor %}
{% endfor %} system"""
REFUSES_SYSTEM = """{% for m in messages %}
{% if m.role == 'system' %}{{ raise_exception('no') }}{% endif %}{{ m.content }}{% endfor %}"""

RED, BLUE = (
    image_from_pil(PIL.new("RGB", (8, 8), name), name, PixelCache()) for name in ("red", "blue")
)
HISTORY = (
    ChatMessage("system", ("Be exact.",)),
    ChatMessage("user", ("How many?",)),
    ChatMessage("assistant", (), (ToolCall("a", "zoom", {"n": 1}), ToolCall("b", "zoom", {}))),
    ChatMessage("tool", ("One.", ImagePart(RED, caption="crop:")), call_id="a"),
    ChatMessage("tool", ("Two.", ImagePart(BLUE)), call_id="b"),
    ChatMessage("system", ("Answer now.",)),
)
IMAGE = {"type": "image"}


def text_part(words):
    return {"type": "text", "text": words}


def chat_for(source):
    return to_chat_input(ModelRequest(HISTORY), ChatTemplate.probe(source), SpecialTokenEscaper([]))


def test_template_features_are_probed():
    def traits(source):
        template = ChatTemplate.probe(source)
        return {name for name, value in vars(template).items() if value is True}

    assert traits(TEMPLATE) == {
        "accepts_string_content",
        "has_system_role",
        "calls_tools",
        "supports_tool_images",
    }
    assert traits(PRINTS_RESULTS) == {"accepts_string_content", "has_system_role", "calls_tools"}
    assert traits(REFUSES_SYSTEM) == {"accepts_string_content"}
    assert traits(PARTS_ONLY) == set()


def test_unsupported_roles_become_user_turns():
    chat = chat_for(PARTS_ONLY)
    assert [(message["role"], message["content"]) for message in chat.messages] == [
        ("user", [text_part("Be exact.\n\nHow many?")]),
        ("assistant", [text_part('zoom({"n": 1})\nzoom({})')]),
        (
            "user",
            [text_part("One.\ncrop:"), IMAGE, text_part("Two."), IMAGE, text_part("Answer now.")],
        ),
    ]
    assert chat.images == [RED, BLUE]


def test_images_follow_all_the_results_that_cannot_hold_them():
    chat = chat_for(PRINTS_RESULTS)
    assert chat.messages[0] == {"role": "system", "content": "Be exact."}
    assert chat.messages[3:] == [
        {"role": "tool", "content": "One.", "tool_call_id": "a"},
        {"role": "tool", "content": "Two.", "tool_call_id": "b"},
        {"role": "user", "content": [text_part("crop:"), IMAGE, IMAGE, text_part("Answer now.")]},
    ]
    assert chat.images == [RED, BLUE]


def test_escaping_breaks_nested_tokens_and_leaves_other_text():
    escape = SpecialTokenEscaper(["<a>", "<<a>>", "\n"])
    assert escape("<<a>> <b>\n") == "<\u200b<\u200ba>> <b>\n"
