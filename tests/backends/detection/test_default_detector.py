import asyncio

import pytest

from openvlharness.backends import detection
from openvlharness.backends.protocols import UnknownPhraseError
from openvlharness.base.errors import UnavailableError
from openvlharness.builders.vision import build_detector
from openvlharness.config.tools import VisionBackendsSection
from openvlharness.context import Context
from openvlharness.hub import models
from openvlharness.media.detections import Detections
from openvlharness.trajectory.events import NoteRecorded, events_of_type


def detect_as(model):
    async def detect(image, phrase, context):
        return Detections(image, phrase, [], [], (), model=model)

    return detect


@pytest.fixture
def make_detector(runtime, monkeypatch):
    def make(device, *working):
        monkeypatch.setattr(detection, "best_device", lambda wanted: device)
        detector = build_detector("auto", VisionBackendsSection(), runtime)
        for part in working:
            monkeypatch.setattr(getattr(detector, part), "detect", detect_as(part))
        return detector

    return make


@pytest.fixture
def refused_downloads(monkeypatch):
    """Make every download fail, and record the requested model names."""
    names = []

    async def fetch(name, context):
        names.append(name)
        await asyncio.sleep(0.01)
        raise UnavailableError(f"cannot download {name}")

    monkeypatch.setattr(models, "fetch_model", fetch)
    return names


@pytest.mark.parametrize(
    ("device", "phrase", "part"),
    [
        ("cpu", "the mugs", "detr"),
        ("cpu", "red cups", "tiny"),
        ("cpu", "animals", "tiny"),
        ("cpu", "coins", "tiny"),
        ("cuda", "cups", "base"),
        ("mps", "coins", "base"),
    ],
)
async def test_the_device_and_the_phrase_choose_the_model(
    make_detector, coffee, context, device, phrase, part
):
    found = await make_detector(device, "detr", "tiny", "base").detect(coffee, phrase, context)
    assert found.model == part
    assert not events_of_type(context.trajectory, NoteRecorded)


@pytest.mark.parametrize(("device", "size"), [("cpu", "tiny"), ("cuda", "base")])
async def test_a_failed_download_is_tried_once_and_reported_once_a_question(
    make_detector, refused_downloads, coffee, device, size
):
    detector, questions = make_detector(device, "detr"), [Context(), Context()]
    results = await asyncio.gather(
        *(detector.detect(coffee, "red cups", context) for context in questions * 3)
    )
    assert {found.model for found in results} == {"detr"}
    assert refused_downloads == [f"IDEA-Research/grounding-dino-{size}"]
    for context in questions:
        [note] = events_of_type(context.trajectory, NoteRecorded)
        assert (note.kind, note.degraded) == ("detector_fallback", True)
        assert refused_downloads[0] in note.text


async def test_after_the_fallback_other_phrases_are_unknown(
    make_detector, refused_downloads, coffee, context
):
    with pytest.raises(UnknownPhraseError, match="coins"):
        await make_detector("cpu").detect(coffee, "coins", context)
    assert [note.kind for note in events_of_type(context.trajectory, NoteRecorded)] == [
        "detector_fallback"
    ]


async def test_a_question_that_detr_covers_is_not_degraded(
    make_detector, refused_downloads, coffee, context
):
    detector = make_detector("cpu", "detr")
    await detector.detect(coffee, "red cups", Context())
    await detector.detect(coffee, "cups", context)
    assert not events_of_type(context.trajectory, NoteRecorded)
