"""Which backend each setting leads to."""

import pytest

from openvlharness.backends.remote import workers
from openvlharness.base.errors import ConfigError
from openvlharness.builders import vision
from openvlharness.config.tools import VisionBackendsSection
from openvlharness.config.validation import validate_as
from openvlharness.context import Context
from openvlharness.media.sources import load_images
from tests.support.http import serve_http
from tests.support.workers import ocr_worker


def backends_section(**settings):
    return validate_as(VisionBackendsSection, settings)


def test_the_automatic_detector_takes_the_settings_of_its_parts(runtime, monkeypatch):
    for name in ("DetrDetector", "GroundingDino"):
        monkeypatch.setattr(vision, name, lambda _, *model, **options: (*model, options))
    given = backends_section(
        detr={"model": "mine"}, grounding_dino={"threshold": 0.2, "device": "cpu"}
    )
    auto = vision.build_detector("auto", given, runtime)
    assert auto.detr == ({"model": "mine", "device": "auto"},)
    assert auto.tiny == (vision.TINY_MODEL, {"threshold": 0.2, "device": "cpu"})

    named = vision.build_detector(
        "auto", backends_section(grounding_dino={"model": "mine"}), runtime
    )
    assert named == ({"model": "mine", "device": "auto"},)
    served = backends_section(grounding_dino={"server_url": "http://127.0.0.1:8084"})
    assert isinstance(
        vision.build_detector("auto", served, runtime), workers.GroundingDinoWorkerClient
    )


def test_the_served_name_and_the_token_may_come_from_the_environment(
    runtime, examples, monkeypatch
):
    def respond(request):
        return ocr_worker(request.headers["Authorization"], model="mine")(request)

    monkeypatch.setenv("OCR_MODEL_ID", "mine")
    monkeypatch.setenv("OVL_SERVER_TOKEN", "sesame")
    [image] = runtime.run(load_images(examples / "coffee.png", runtime.pixel_cache))
    with serve_http(respond) as url:
        reader = vision.build_ocr(backends_section(ocr={"server_url": url}).ocr, runtime)
        assert runtime.run(reader.read(image, Context())).text == "Bearer sesame"


@pytest.mark.parametrize("key", ["ocr", "camera_trajectory"])
def test_a_model_that_would_be_ignored_is_refused(key):
    with pytest.raises(ConfigError, match="takes no model; for this one, set engine"):
        backends_section(**{key: {"model": "mine"}})
