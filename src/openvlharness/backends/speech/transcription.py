"""Transcribing a recording clip by clip, with Whisper or an OpenAI-compatible endpoint."""

from __future__ import annotations

import asyncio
import time
import zlib
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from pathlib import Path
from statistics import fmean
from typing import Protocol

from openvlharness.backends.pretrained import (
    PretrainedModel,
    load_pretrained_strict,
    release_freed_memory,
)
from openvlharness.backends.speech.activity import SpeechClip, find_pauses, find_speech
from openvlharness.base.errors import InputError, UnavailableError
from openvlharness.base.http import FileUpload, HttpClient, HttpEndpoint, HttpResponse
from openvlharness.base.text import parse_json_leniently
from openvlharness.context import Context
from openvlharness.documents.sentences import sentence_spans
from openvlharness.media.sound import (
    SAMPLE_RATE,
    SUBTITLE_LINE_CHARACTERS,
    SoundTrack,
    SpeechTranscript,
    SpokenSegment,
    encode_wav,
    split_evenly,
)
from openvlharness.models.server_errors import classify_error
from openvlharness.models.weights import WeightsManager
from openvlharness.trajectory.events import ProgressUpdated

WHISPER_MODEL = "openai/whisper-base"
ACCURATE_WHISPER_MODEL = "openai/whisper-small"
RETRY_SECONDS = 300
MIN_SURE_LOG_PROBABILITY = -0.35
MAX_NO_SPEECH_PROBABILITY = 0.6
MAX_COMPRESSION_RATIO = 2.4  # text that compresses better is a loop
MAX_TOKENS_PER_SECOND = 14
TIMESTAMP_SECONDS = 0.02
MAX_SEGMENT_CHARACTERS = 2 * SUBTITLE_LINE_CHARACTERS
LETTERS_PER_DIGIT = 4  # a digit takes about as long to say


@dataclass(frozen=True)
class ClipTranscript:
    """The segments of one clip, timed from its start."""

    segments: Sequence[SpokenSegment] = ()
    language: str = ""
    log_probability: float = 0.0
    """The mean over its words' tokens, if the recognizer gives it."""


class ClipRecognizer(Protocol):
    """A speech recognizer for at most 30 seconds of sound."""

    @property
    def name(self) -> str: ...

    @property
    def language(self) -> str | None: ...

    async def recognize(self, clip: SpeechClip, context: Context) -> ClipTranscript: ...


@dataclass(frozen=True)
class ClipTranscriber:
    """A transcriber that holds one clip in memory at a time, however long the recording is."""

    recognizer: ClipRecognizer

    @property
    def cache_key(self) -> object:
        return self.recognizer.name, self.recognizer.language, MAX_SEGMENT_CHARACTERS

    async def transcribe(self, sound: SoundTrack, context: Context) -> SpeechTranscript:
        problems, segments, languages = list[str](), list[SpokenSegment](), Counter[str]()
        clips, task = find_speech(sound.samples(problems)), f"Listening to {sound.name}"
        try:
            while clip := await asyncio.to_thread(next, clips, None):
                context.record(ProgressUpdated(f"{task}, at {clip.start:.0f} s"))
                heard = await self.recognizer.recognize(clip, context)
                context.record(ProgressUpdated(f"{task}, at {clip.start:.0f} s", finished=True))
                languages[heard.language] += len(heard.segments)
                for each in heard.segments:
                    segments += split_segment(each, clip)
        finally:
            release_freed_memory()
        for problem in problems:
            context.degrade("sound_damaged", problem)
        if sound.track_count > 1:
            context.note(
                "sound_track", f"Of {sound.track_count} sound tracks, the default was heard"
            )
        language = max(+languages, key=languages.__getitem__, default="")
        return SpeechTranscript(sound.name, tuple(segments), language, self.recognizer.name)


def split_segment(segment: SpokenSegment, clip: SpeechClip) -> list[SpokenSegment]:
    """Split a clip's segment into sentences that fit a subtitle, timed from the recording's start.

    A recognizer times only whole segments, so the times between the parts are those of pauses.
    """
    text = " ".join(segment.text.split())
    sentences = (text[start:end].strip() for start, end in sentence_spans(text))
    parts = [part for each in sentences for part in split_evenly(each, MAX_SEGMENT_CHARACTERS)]
    if not (parts := [part for part in parts if any(map(str.isalnum, part))]):
        return []
    start, end = (min(time, clip.seconds) for time in (segment.start, segment.end))
    weights = [sum(LETTERS_PER_DIGIT if c.isdigit() else 1 for c in part) for part in parts]
    times = [
        round(clip.start + t, 2) for t in (start, *find_pauses(clip, start, end, weights), end)
    ]
    return [SpokenSegment(*span, part) for span, part in zip(pairwise(times), parts, strict=True)]


class WhisperRecognizer:
    """Whisper in this process. It detects each clip's language, unless `language` is given."""

    def __init__(
        self,
        weights: WeightsManager,
        model: str = WHISPER_MODEL,
        device: str = "auto",
        language: str | None = None,
    ) -> None:
        self.name, self.language = model, language
        self._network = PretrainedModel(weights, model, device, _WhisperNetwork)

    async def recognize(self, clip: SpeechClip, context: Context) -> ClipTranscript:
        return await self._network.run(lambda net: net.recognize(clip, self.language), context)


@dataclass
class CascadeRecognizer:
    """A fast recognizer, and a slower, better one for the clips of which the first is unsure."""

    fast: ClipRecognizer
    accurate: ClipRecognizer
    _error: str = ""
    _retry_at: float = 0.0

    @property
    def name(self) -> str:
        return f"{self.fast.name}, {self.accurate.name}"

    @property
    def language(self) -> str | None:
        return self.fast.language

    async def recognize(self, clip: SpeechClip, context: Context) -> ClipTranscript:
        heard = await self.fast.recognize(clip, context)
        if heard.log_probability >= MIN_SURE_LOG_PROBABILITY:
            return heard
        if time.monotonic() >= self._retry_at:  # a failed download is not repeated for each clip
            try:
                return await self.accurate.recognize(clip, context)
            except UnavailableError as error:
                self._error, self._retry_at = str(error), time.monotonic() + RETRY_SECONDS
        context.degrade("speech_unsure", f"Some words may be misheard: {self._error}")
        return heard


class _WhisperNetwork:
    def __init__(self, folder: Path, device: str) -> None:
        import torch
        from transformers import WhisperForConditionalGeneration, WhisperProcessor

        self._processor = WhisperProcessor.from_pretrained(folder)
        model = load_pretrained_strict(WhisperForConditionalGeneration, folder, dtype=torch.float32)
        self._model, self._config = model.to(device), model.generation_config

    def recognize(self, clip: SpeechClip, language: str | None) -> ClipTranscript:
        import torch
        from transformers import GenerationMixin, WhisperTimeStampLogitsProcessor

        config, model, tokenizer = self._config, self._model, self._processor.tokenizer
        features = self._processor(clip.samples, sampling_rate=SAMPLE_RATE, return_tensors="pt")
        with torch.inference_mode():
            encoded = model.get_encoder()(features.input_features.to(model.device))
            start = torch.tensor([[config.decoder_start_token_id]], device=model.device)
            first = model(encoder_outputs=encoded, decoder_input_ids=start).logits[0, 0].softmax(0)
            if first[config.no_timestamps_token_id - 1] > MAX_NO_SPEECH_PROBABILITY:
                return ClipTranscript()
            prompt = [config.decoder_start_token_id]
            if getattr(config, "is_multilingual", False):
                ids = {token.strip("<|>"): id_ for token, id_ in config.lang_to_id.items()}
                language = language or max(ids, key=lambda code: float(first[ids[code]]))
                if language not in ids:
                    raise InputError(
                        f"Whisper has no language '{language}'; give a code such as de"
                    )
                prompt += [ids[language], config.task_to_id["transcribe"]]
            # Whisper's own `generate` would run the encoder again.
            output = GenerationMixin.generate(
                model,
                encoder_outputs=encoded,
                decoder_input_ids=start.new_tensor([prompt]),
                max_new_tokens=min(440, 24 + int(MAX_TOKENS_PER_SECOND * clip.seconds)),
                logits_processor=[WhisperTimeStampLogitsProcessor(config, len(prompt))],
                begin_suppress_tokens=None,
                return_dict_in_generate=True,
                output_logits=True,
            )
        tokens = output.sequences[0, len(prompt) :].tolist()
        log_probabilities = [
            float(logits[0].log_softmax(0)[token])
            for token, logits in zip(tokens, output.logits, strict=True)
            if token < config.eos_token_id
        ]
        segments, words, began = [], list[int](), 0.0
        for token in tokens:
            time = (token - config.no_timestamps_token_id - 1) * TIMESTAMP_SECONDS
            if time >= 0:
                segments += [SpokenSegment(began, time, tokenizer.decode(words))] if words else []
                words, began = [], time
            elif token < config.eos_token_id:
                words.append(token)
        segments += [SpokenSegment(began, clip.seconds, tokenizer.decode(words))] if words else []
        return ClipTranscript(
            [each for each in segments if not _is_loop(each.text)],
            language or "en",
            fmean(log_probabilities or [0]),
        )


def _is_loop(text: str) -> bool:
    return len(text.encode()) > MAX_COMPRESSION_RATIO * len(zlib.compress(text.encode()))


@dataclass
class EndpointRecognizer:
    """A server's `/audio/transcriptions` route. It is sent only the clips' samples."""

    http: HttpClient
    endpoint: HttpEndpoint
    name: str
    language: str | None = None
    _format: str = "verbose_json"

    async def recognize(self, clip: SpeechClip, context: Context) -> ClipTranscript:
        form: list[tuple[str, str | FileUpload]] = [("model", self.name)]
        form += [("language", self.language)] if self.language else []
        form.append(("file", FileUpload("clip.wav", "audio/wav", encode_wav(clip.samples))))
        endpoint = replace(self.endpoint, url=f"{self.endpoint.url}/audio/transcriptions")

        def read(response: HttpResponse) -> ClipTranscript | None:
            body = parse_json_leniently(response.body)
            if response.status in (400, 422) and b"verbose_json" in response.body and is_verbose:
                self._format = "json"  # some models give no times
                return None
            if response.status != 200:
                raise classify_error(response, body, endpoint, "services.tools.speech.key")
            try:
                timed = body.get("segments") or [{"start": 0, "end": clip.seconds, **body}]
                segments = [
                    SpokenSegment(float(s["start"]), float(s["end"]), s["text"]) for s in timed
                ]
                return ClipTranscript(segments, str(body.get("language") or self.language or ""))
            except (AttributeError, LookupError, TypeError, ValueError):
                raise UnavailableError(f"{endpoint.url} did not send a transcription") from None

        while True:
            is_verbose, sent = self._format != "json", [("response_format", self._format), *form]
            if heard := await self.http.post_form(endpoint, sent, read):
                return heard
