"""Speech in sound files and videos: with the real Whisper, and through a transcription endpoint."""

import io
import wave

import av
import numpy as np
import pytest

from openvlharness import InputError, build_agent
from openvlharness.backends.speech.activity import SpeechClip
from openvlharness.backends.speech.transcription import split_segment
from openvlharness.cli.main import run
from openvlharness.media.sound import (
    SAMPLE_RATE,
    SoundTrack,
    SpeechTranscript,
    SpokenSegment,
    encode_wav,
)
from openvlharness.trajectory.events import ToolCalled, events_of_type
from tests.support.http import Http, serve_http
from tests.support.numbered_videos import numbered_frame
from tests.support.providers import call_reply, text_of

TINY = {"calls_tools": False, "routing": "embeddings", "evidence_with_image": False, "brief": True}
SILENCE = np.zeros(20 * SAMPLE_RATE, np.float32)


@pytest.fixture(scope="module")
def voice(examples):
    return np.concatenate(list(SoundTrack(examples / "meeting.ogg", "", "").samples([])))


def write_film(path, *tracks, default=0):
    with av.open(str(path), "w") as container:
        video = container.add_stream("libx264", 1)
        video.width, video.height = 160, 48
        streams = [container.add_stream("aac", SAMPLE_RATE, layout="mono") for _ in tracks]
        for index, stream in enumerate(streams):
            stream.disposition = int(index == default)
        for second in range(32):
            container.mux(video.encode(av.VideoFrame.from_ndarray(numbered_frame(second), "rgb24")))
        container.mux(video.encode())
        for stream, samples in zip(streams, tracks, strict=True):
            frame = av.AudioFrame.from_ndarray(samples[None], "fltp", "mono")
            frame.sample_rate = SAMPLE_RATE
            container.mux([*stream.encode(frame), *stream.encode()])
    return path


@pytest.fixture
def server(provider):
    return provider("a guess")


@pytest.fixture
def agent(server, agent_for):
    return agent_for(server, entry={"profile": TINY}, tools=["speech"])


@pytest.mark.weights
def test_what_is_said_is_quoted_with_its_time(agent, server, voice, tmp_path):
    film = write_film(tmp_path / "a.mp4", np.concatenate([SILENCE, voice]))
    answer = agent.ask(film, "When is the next meeting?")
    assert "on Friday at" in answer.text
    assert answer.sources[0].time == pytest.approx(22, abs=1)
    answer = agent.ask(film, "What is the budget for the roof?")
    assert (answer.text, answer.basis, server.requests) == ("$4,000", "quoted", [])
    assert agent.ask(film, "Does she mention Maria?").text == "Yes"


@pytest.mark.weights
def test_the_default_one_of_several_tracks_is_heard(agent, voice, tmp_path):
    film = write_film(tmp_path / "a.mkv", SILENCE, voice, default=1)
    assert "quarterly review" in agent.ask(film, "What is said?").text


@pytest.mark.weights
@pytest.mark.parametrize("hertz", [0, 440])
def test_silence_and_a_tone_give_no_words(agent, hertz):
    tone = 0.5 * np.sin(2 * np.pi * hertz * np.arange(len(SILENCE)) / SAMPLE_RATE)
    answer = agent.ask(encode_wav(tone), "What is said?")
    assert (answer.basis, answer.error.startswith("No speech is heard")) == ("not_found", True)


@pytest.mark.weights
def test_read_writes_subtitles(examples, tmp_path):
    assert run(["read", str(examples / "meeting.ogg"), "--out", str(tmp_path / "a.srt")]) == 0
    cues = [cue.splitlines() for cue in (tmp_path / "a.srt").read_text().split("\n\n")]
    assert [text.split()[0] for _, _, text in cues] == ["Welcome", "The", "The", "Please"]
    starts = [float(times[6:12].replace(",", ".")) for _, times, _ in cues]
    assert starts == pytest.approx([0, 1.9, 4.2, 6.8], abs=0.5)


def test_a_long_segment_is_divided_at_its_pauses(voice):
    first, second, pause = voice[3200:28000], voice[32000:104000], SILENCE[:6400]
    clip = SpeechClip(60, np.concatenate([first, pause, second]))
    text = (
        "The first one is said fast. The second one, on the other hand, is said a lot more slowly."
    )
    one, two = split_segment(SpokenSegment(0, clip.seconds, text), clip)
    assert (one.start, one.end, two.end) == (60, two.start, 60 + clip.seconds)
    assert 61.55 < two.start < 61.95


@pytest.mark.parametrize(
    "text", ["so we went on and on, " * 12, "会议改到星期五" * 30, "Yes. " * 40]
)
def test_a_subtitle_has_two_short_lines_at_most(text):
    segments = split_segment(SpokenSegment(0, 20, text), SpeechClip(0, SILENCE))
    assert all(each.start < each.end for each in segments)
    cues = SpeechTranscript("a.wav", tuple(segments)).subtitles("srt").split("\n\n")
    lines = [cue.splitlines()[2:] for cue in cues]
    assert all(len(cue) <= 2 and max(map(len, cue)) <= 46 for cue in lines)
    assert "".join(map("".join, lines)).replace(" ", "") == text.replace(" ", "")


@pytest.mark.weights
@pytest.mark.parametrize(
    "question", ["What is the budget for the garden?", "How much is the garden budget?"]
)
def test_the_value_of_another_thing_is_not_given(agent_for, server, examples, question):
    agent = agent_for(server, entry={"profile": TINY}, tools=["speech", "ocr"])
    answer = agent.ask(examples / "meeting.ogg", question)
    assert (answer.basis, answer.error) == ("not_found", "Nothing about 'garden' is said")
    assert not server.requests


def test_a_video_without_sound_says_so_and_its_pictures_work(agent, tmp_path):
    film = write_film(tmp_path / "mute.mp4")
    assert agent.ask(film, "What is said?").error == "mute.mp4 has no sound"
    assert agent.ask(film, "How long is the video?").text == "32 seconds"


def test_nothing_is_heard_for_a_question_about_the_pictures(agent, voice, tmp_path):
    answer = agent.ask(write_film(tmp_path / "a.mp4", voice), "What colour is the background?")
    assert (answer.text, events_of_type(answer.events, ToolCalled)) == ("a guess", [])


def test_a_sound_file_that_is_cut_off_names_the_cause(examples, runtime):
    with pytest.raises(InputError, match=r"damaged|cut off"):
        build_agent(runtime=runtime).read((examples / "meeting.ogg").read_bytes()[:60])


def test_an_endpoint_gets_only_the_speech_and_a_model_gets_its_times(provider, agent_for, voice):
    clips = []

    def transcribe(received):
        assert received.path == "/v1/audio/transcriptions"
        if b"verbose_json" in received.body[:300]:
            return Http(400, {"error": {"message": "response_format 'verbose_json' is not usable"}})
        with wave.open(io.BytesIO(received.body[received.body.index(b"RIFF") :])) as clip:
            clips.append(clip.getnframes() / SAMPLE_RATE)
        return Http(200, {"text": "The code is 7419."})

    server = provider(call_reply("Speech_Tool"), "<answer>7419</answer>")
    with serve_http(transcribe) as url:
        config = {"services": {"tools": {"speech": {"base_url": url}}}, "cache": "off"}
        answer = agent_for(server, config, tools=["speech"], strategy="tools").ask(
            encode_wav(np.concatenate([SILENCE, voice, SILENCE])), "What is the code?"
        )
    assert clips == [pytest.approx(len(voice) / SAMPLE_RATE, abs=1.5)]
    assert "s] The code is 7419." in text_of(server.requests[1])
    assert (answer.basis, answer.sources[0].time) == ("quoted", pytest.approx(20, abs=1))
