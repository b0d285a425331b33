import io

import numpy as np
import pytest
from PIL import Image

from openvlharness.sandbox.process import SandboxLimits


def result_images(result):
    return [Image.open(io.BytesIO(png), formats=["PNG"]) for png in result.figures]


@pytest.mark.parametrize(
    ("value", "greys"),
    [
        (np.array([[3, 200]], np.uint8), [3, 200]),
        (np.array([[False, True]]), [0, 255]),
        (np.array([[0.2, 0.4]]), [51, 102]),
        (np.array([[2.0, np.nan, 3.0, 7.0]]), [0, 0, 51, 255]),
        (np.array([[[9.0] * 3, [90.0] * 3]]), [9, 90]),
        (np.full((1, 2), np.inf), [0, 0]),
        (Image.new("RGBA", (1, 1)), [255]),
        (Image.fromarray(np.array([[300, 900]], np.uint16)), [0, 255]),
    ],
)
async def test_show_draws_images_and_arrays(kernel, value, greys):
    (picture,) = result_images(await kernel.run("show(value)", {"value": value}))
    assert np.asarray(picture)[0, :, 0].tolist() == greys


async def test_show_names_what_it_cannot_draw(kernel):
    result = await kernel.run("show(a)", {"a": np.zeros((3, 5, 5))})
    assert "shape (3, 5, 5)" in result.error.message
    assert "not str" in (await kernel.run("show('a.png')")).error.message


async def test_figures_are_capped_and_outlive_a_crash(sandbox):
    async with sandbox.open(SandboxLimits(figures=2, figure_side=100)) as kernel:
        code = "image.show()\nprint(image.size)\nshow([image] * 5)\nimport os; os._exit(1)"
        result = await kernel.run(code, {"image": Image.new("RGB", (400, 200))})
    assert [picture.size for picture in result_images(result)] == [(100, 50)] * 2
    assert result.output == "(400, 200)\n[Only a cell's first 2 figures are shown.]\n"


async def test_matplotlib_figures_are_shown_once_each(kernel, cell_output):
    pytest.importorskip("matplotlib")
    assert await cell_output(kernel, "import sys; print('matplotlib' in sys.modules)") == "False"
    code = (
        "import matplotlib.pyplot as plt\n"
        "plt.figure(facecolor='red'); plt.title('shown'); plt.show()\n"
        "passed = plt.figure(facecolor='lime'); plt.plot([1, 2]); show(passed)\n"
        "plt.figure(facecolor='blue'); plt.bar(['left open'], [1]); plt.figure()"
    )
    result = await kernel.run(code)
    assert (result.error, result.output) == (None, "")
    corners = [picture.getpixel((0, 0)) for picture in result_images(result)]
    assert corners == [(255, 0, 0), (0, 255, 0), (0, 0, 255)]
    assert (await kernel.run("pass")).figures == ()
