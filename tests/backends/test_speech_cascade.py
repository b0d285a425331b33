"""The second speech recognizer, which takes the clips of which the first is unsure."""

from openvlharness.backends.speech import transcription
from openvlharness.backends.speech.transcription import CascadeRecognizer, ClipTranscript
from openvlharness.base.errors import UnavailableError
from openvlharness.context import Context
from openvlharness.trajectory.events import has_note

UNSURE = ClipTranscript(log_probability=-1.0)


class Unsure:
    async def recognize(self, clip, context):
        return UNSURE


class NotDownloaded:
    calls = 0

    async def recognize(self, clip, context):
        self.calls += 1
        raise UnavailableError("the download failed")


async def test_a_failed_download_is_not_repeated_for_each_clip_but_is_always_reported():
    cascade = CascadeRecognizer(Unsure(), accurate := NotDownloaded())
    for context in (Context(), Context()):
        assert await cascade.recognize(None, context) == UNSURE
        assert has_note(context.trajectory, "speech_unsure")
    assert accurate.calls == 1


async def test_it_is_tried_again_later(monkeypatch):
    monkeypatch.setattr(transcription, "RETRY_SECONDS", 0)
    cascade = CascadeRecognizer(Unsure(), accurate := NotDownloaded())
    for _ in range(2):
        await cascade.recognize(None, Context())
    assert accurate.calls == 2
