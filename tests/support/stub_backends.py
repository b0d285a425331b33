"""One stub that implements every backend, and a scripted call to each tool."""

import numpy as np

from openvlharness.backends.web.types import (
    IMAGE_PLACEHOLDER,
    Degradation,
    SearchResult,
    VisitedPage,
    VisitResult,
)
from openvlharness.media.cameras import CameraPoses, DepthMap
from openvlharness.media.detections import TextRegion, Transcript
from tests.support.images import (
    SquareFinder,
    SquareMasker,
    as_image,
    draw_red_blue_halves,
    draw_squares,
)
from tests.support.providers import call_reply

PHOTOS = [draw_squares(red=[(600, 100, 700, 200), (100, 300, 150, 400)]), draw_red_blue_halves()]
GROUNDING_CALL = call_reply("Visual_Grounding_Tool", query="red squares", image_id="input_image_1")
VISION_CALLS = [
    GROUNDING_CALL,
    call_reply("OCR_Tool", image_id="input_image_2"),
    call_reply("Depth_Estimation_Tool", image_id="input_image_2", colormap="grayscale"),
    call_reply("Camera_Trajectory_Tool", image_ids=["input_image_2", "input_image_1"]),
]
SEARCH_CALLS = [
    call_reply("Text_Search_Tool", query="flags", search_type="images"),
    call_reply("Image_Search_Tool", image_id="input_image_2"),
    call_reply("Webpage_Visit_Tool", urls=["webpage_url_1"], goal="the year"),
]


class StubBackends:
    """A stub that implements every backend protocol, and records its calls in `calls`."""

    def __init__(self):
        self.calls = []

    async def detect(self, image, phrase, context):
        self.calls.append("detect")
        return await SquareFinder().detect(image, phrase, context)

    async def segment(self, found, context):
        self.calls.append("segment")
        return await SquareMasker().segment(found, context)

    async def read(self, image, context):
        self.calls.append("read")
        return Transcript(image, "ÉTÉ 7", (TextRegion("ÉTÉ 7", (1.5, 2, 30, 40), 0.875),), "r")

    async def estimate(self, image, context):
        self.calls.append("estimate")
        depth = 1 + np.asarray(image.pixels(), np.float32)[..., 0] / 77
        return DepthMap(image, depth, "meters", model="d", device="cpu")

    async def locate(self, images, context):
        self.calls.append("locate")
        poses = np.array([np.c_[np.eye(3), [-1.5 * i, 0, 0]] for i in range(len(images))])
        return CameraPoses(
            tuple(images), poses, np.array([np.eye(3)] * len(images)), "meters", model="p"
        )

    async def search(self, query, search_type, context):
        text = f"{search_type} for {query}: https://example.org/flag {IMAGE_PLACEHOLDER}"
        shortfall = Degradation("summarize", "empty_output", "Not summarised")
        return SearchResult(
            text, (as_image(draw_red_blue_halves((60, 40))),), degradations=(shortfall,)
        )

    async def match(self, image, context):
        shortfall = Degradation("serper_account", "http_402", "No credits")
        return SearchResult(f"SEARCH UNAVAILABLE for {image.size}", (), True, (shortfall,))

    async def visit(self, urls, goal, context):
        return VisitResult(f"{goal}: 1794", tuple(VisitedPage(url, "text", "1794") for url in urls))
