"""End-to-end tests of the report, from a question that an agent answered."""

import numpy as np
import pytest

from openvlharness.media.cameras import DepthMap
from tests.support.browser import chromium, offline_page, screenshot
from tests.support.images import draw_red_blue_halves, is_near_colour
from tests.support.providers import call_reply, zoom_reply


class RampDepth:
    async def estimate(self, image, context):
        row = np.linspace(1, 5, image.width, dtype=np.float32)
        return DepthMap(image, np.tile(row, (image.height, 1)), "meters")


def test_a_depth_map_is_shown_in_its_step(provider, agent_for, tmp_path):
    server = provider(
        call_reply("Depth_Estimation_Tool", colormap="grayscale"), "<answer>Left</answer>"
    )
    agent = agent_for(server, tools=["depth"], backends={"depth": RampDepth()})
    agent.ask(draw_red_blue_halves((400, 200)), "Which side is nearer?").save_report(
        tmp_path / "r.html"
    )
    with chromium() as browser, offline_page(browser, tmp_path / "r.html") as page:
        shown = screenshot(page.locator(".figures .annotated-image"))
    for share in (0.25, 0.75):
        pixel = shown.getpixel((int(shown.width * share), shown.height // 2))
        assert is_near_colour(pixel, (255 * share,) * 3)


def test_the_depth_under_the_pointer_is_read_from_a_crop(provider, agent_for, tmp_path):
    measure = call_reply("Depth_Estimation_Tool", image_id="tool_generated_image_1")
    server = provider(zoom_reply(500, 0, 1000, 1000), measure, "<answer>Far</answer>")
    agent = agent_for(server, tools=["zoom", "depth"], backends={"depth": RampDepth()})
    agent.ask(draw_red_blue_halves((400, 200)), "How far is the blue?").save_report(
        tmp_path / "r.html"
    )
    with chromium() as browser, offline_page(browser, tmp_path / "r.html") as page:
        crop = page.locator(".viewport .depth").bounding_box()

        def reading(share):
            page.mouse.move(crop["x"] + share * crop["width"], crop["y"] + crop["height"] / 2)
            return page.locator(".depth-tooltip").text_content().removesuffix(" m")

        assert [float(reading(s)) for s in (0.25, 0.75)] == pytest.approx([2, 4], abs=0.05)
        assert reading(-0.3) == ""
