import base64

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from openvlharness.base.errors import ToolError
from openvlharness.media.cameras import DepthMap
from openvlharness.memory import MemorySettings, WorkingMemory
from openvlharness.memory.catalog import binding_descriptors
from openvlharness.memory.values import slugify, value_fields
from tests.support.http import Http, serve_http
from tests.support.images import as_image, draw_red_blue_halves, file_bytes

CAT, DOG = (
    as_image(draw_red_blue_halves(), "pets/Cat.jpg"),
    as_image(draw_red_blue_halves((50, 50)), "other/cat.jpg"),
)


def make_memory(*inputs, **options):
    memory = WorkingMemory(MemorySettings(**options))
    memory.images.add_inputs(inputs)
    return memory


@pytest.mark.parametrize(
    "name",
    [
        None,
        "",
        "input_image_1",
        "[INPUT_IMAGE_1]",
        "image_1",
        "image.png",
        "cat.JPG",
        "pets/Cat.jpg",
    ],
)
def test_aliases_of_a_single_input(name):
    memory = make_memory(CAT)
    memory.images.add(CAT.crop((0, 0, 9, 9)), "tool_output:zoom")
    assert memory.image(name) == CAT


@pytest.mark.parametrize("name", ["input_image_2", "tool_generated_image_1", "photo.jpg"])
def test_unknown_handle_error_lists_valid_handles(name):
    with pytest.raises(ToolError, match=f"no image '{name}'. Available image ids: input_image_1"):
        make_memory(CAT).image(name)


@pytest.mark.parametrize("name", [None, "image", "cat.jpg"])
def test_ambiguous_reference_is_an_error(name):
    with pytest.raises(ToolError, match="input_image_1, input_image_2"):
        make_memory(CAT, DOG).image(name)


def test_handle_numbering():
    memory = make_memory()
    assert memory.images.add_inputs([CAT, CAT]) == ["input_image_1", "input_image_2"]
    assert memory.images.add_inputs([DOG, CAT]) == ["input_image_3", "input_image_1"]
    crops = [CAT.crop((0, 0, side, 9)) for side in (9, 8, 9)]
    assert [memory.images.add(crop, "zoom")[-1] for crop in crops] == ["1", "2", "1"]


async def test_a_model_can_name_inline_data_but_no_file_or_private_address(tmp_path):
    data, memory, seen = file_bytes(draw_red_blue_halves((30, 30))), make_memory(CAT), []
    (tmp_path / "a.png").write_bytes(data)
    entry = await memory.images.resolve(f"data:image/png;base64,{base64.b64encode(data).decode()}")
    assert (entry.handle, entry.image.size) == ("tool_generated_image_1", (30, 30))
    with serve_http(lambda request: seen.append(request) or Http(200, data)) as url:
        link = memory.images.add_url(f"{url}/b.png")
        for name in (str(tmp_path / "a.png"), (tmp_path / "a.png").as_uri(), f"{url}/a.png", link):
            with pytest.raises(ToolError, match="Available image ids"):
                await memory.images.resolve(name)
    assert seen == []


async def test_image_url_is_downloaded_lazily_and_once(monkeypatch):
    monkeypatch.setattr("openvlharness.base.download.is_public_address", lambda address: True)
    memory, seen = make_memory(), []
    with serve_http(
        lambda request: seen.append(request) or Http(200, file_bytes(draw_red_blue_halves()))
    ) as url:
        assert (
            memory.urls.replace_with_handles(f"Image: {url}/x <img>", "search")
            == "Image: [tool_generated_image_1]"
        )
        assert seen == []
        for _ in range(2):
            await memory.images.resolve("tool_generated_image_1")
    assert (len(seen), memory.image("tool_generated_image_1").size) == (1, (200, 100))


def test_pages_get_handles_and_old_ones_still_resolve():
    memory = make_memory(listed_pages=1)
    text = "See https://a.example/x_(y), (https://b.example/z) and https://a.example/x_(y)."
    short = memory.urls.replace_with_handles(text, "search")
    assert short == "See [webpage_url_1], ([webpage_url_2]) and [webpage_url_1]."
    assert memory.environment_update(None).endswith(
        "Web pages:\n- webpage_url_2: search (b.example)"
    )
    assert memory.urls.resolve("[webpage_url_1]") == "https://a.example/x_(y)"
    assert memory.urls.resolve("c.example") == "c.example"


@pytest.mark.parametrize(
    ("query", "tail"),
    [
        ("Red Mug!", "red_mug"),
        ("3 cats", "q_3_cats"),
        ("??", "result"),
        ("猫", "猫"),
        ("a" * 99, "a" * 30),
    ],
)
def test_slugs(query, tail):
    assert slugify(query) == tail


@settings(derandomize=True, deadline=None)
@given(
    st.lists(
        st.sampled_from(["cat", "cat 2", "ｃａｔ", "猫", "кот", "बिल्ली", "print", "np", "if"])
        | st.text()
    )
)
def test_every_binding_can_be_read_back_by_code(queries):
    memory, wanted = make_memory(), [*queries, *(f"segment_{slugify(query)}" for query in queries)]
    names = [memory.values.add(name, {}, "tool", {}) for name in wanted]
    variables = {name: index for index, name in enumerate(names)}
    assert eval(f"[{', '.join(names)}]", variables) == list(range(len(wanted)))
    assert not {"print", "np"} & set(names)


def test_depth_names_its_image_and_is_never_wrongly_called_metres():
    memory, depth = make_memory(CAT), np.ones((100, 200), np.float32)
    metric, relative = (
        value_fields(DepthMap(CAT, depth, u), memory.images) for u in ("meters", "relative")
    )
    assert (metric["image_id"].value, metric["units"].value) == ("input_image_1", "meters")
    assert metric["depth_meters"].value is depth
    assert "depth_meters" not in relative


def test_binding_descriptors_give_array_shapes():
    memory = make_memory(CAT)
    memory.values.add("depth", DepthMap(CAT, np.ones((100, 200), np.float32), "meters"), "tool", {})
    field = binding_descriptors(memory)["depth"]["fields"]["depth_meters"]
    assert (field["dtype"], field["shape_hint"]) == ("ndarray(100, 200)", "(100, 200)")


def test_the_environment_update():
    memory = make_memory(CAT, details=False)
    first = memory.environment_update(None)
    assert first.startswith("Environment Update")
    assert first.endswith("- input_image_1: user_input")
    assert memory.environment_update(first) == first
    memory.values.add("sizes", {"a": 1, "b": 2}, "tool", {})
    assert memory.environment_update(first).endswith("- sizes: dict (keys: a, b)")
    assert "no images" in make_memory().environment_update(None)


def test_on_change_repeats_nothing():
    memory = make_memory(CAT, emit_policy="on_change", details=False)
    first = memory.environment_update(None)
    assert memory.environment_update(first) is None
    memory.images.add(DOG, "tool_output:zoom")
    assert "tool_generated_image_1: tool_output:zoom" in memory.environment_update(first)


def test_a_long_document_is_listed_briefly():
    update = make_memory(
        *(CAT.crop((0, 0, width, 9)) for width in range(1, 201)), details=False
    ).environment_update(None)
    assert len(update.splitlines()) < 30
    assert "input_image_23 to input_image_199" in update
