"""Handlers for questions about the words in a recording: what is said, and what is on screen."""

from __future__ import annotations

import asyncio
import re
from collections.abc import Sequence
from dataclasses import replace
from pathlib import PurePath

from babel import Locale
from rapidfuzz import fuzz

from openvlharness.agents.guided.printed import handle_document
from openvlharness.agents.guided.session import GuidedFinding, ToolSession
from openvlharness.agents.guided.video_query import TimeReferences
from openvlharness.agents.guided.video_tracks import VideoContext
from openvlharness.backends.frame_selection import choose_still_frames
from openvlharness.base.errors import UnavailableError
from openvlharness.documents.passage_answer import answer_with_paraphrases
from openvlharness.documents.passages import is_english, query_terms, search_terms
from openvlharness.documents.print_detection import looks_printed
from openvlharness.documents.sentence_query import ValueQuery, answer_from_quotes, guess_value
from openvlharness.documents.sentences import QuotableSentence, plain_sentences, rank_sentences
from openvlharness.documents.text_query import (
    PROPER_NAME,
    MentionQuery,
    absent_words,
    answer_other_name,
)
from openvlharness.media.sound import SpeechTranscript
from openvlharness.media.video import Video, sample_evenly
from openvlharness.tools.document_search import DocumentSearchTool
from openvlharness.tools.ocr import TextRecognitionTool
from openvlharness.tools.speech import SpeechTool
from openvlharness.trajectory.sources import DerivedAnswer, Source

SAYS = r"(?:says?|said|saying|mentions?|mentioned|(?:talks?|talking|speaks?|speaking) (?:about|of))"
ABOUT_SPEECH = re.compile(
    rf"\b(?:{SAYS}|spoken|speech|speakers?|narrat\w+|voice\w*|hear|heard|audio|transcri\w+|announc\w+|told|tells?|asks?|discuss\w*|talk\w*)\b",
    re.IGNORECASE,
)
ABOUT_TEXT = re.compile(
    r"\b(?:text|written|printed|slides?|signs?|titles?|captions?|labels?|plates?"
    r"|on(?: the)?.screen)\b",
    re.IGNORECASE,
)
ABOUT_SIGHT = re.compile(
    r"\b(?:colou?rs?|wear\w*|look\w*|see|seen|show\w*|visible|doing|happen\w*|describe|holding|animals?|scene|background)\b",
    re.IGNORECASE,
)
WHOLE_TRANSCRIPT = re.compile(
    r"(?:please )?(?:transcribe(?: (?:the|this|it)\b(?: \w+)?)?|(?:give me (?:a|the) )?transcript"
    r"|what(?: is|'s| was| gets)(?: being)? (?:said|spoken)"
    r"|what (?:do|does|did|is|are) (?:he|she|they|it|(?:the|this) \w+) say(?:ing)?)"
    r"(?: (?:in|on|of) (?:the|this) \w+)?\W*",
    re.IGNORECASE,
)
SPEAKER = r"(?:he|she|they|it|someone|anyone|(?:the|this) \w+)"
WHEN_SAID = re.compile(
    rf"(?:when|at what (?:time|point)) (?:(?:does|do|did) {SPEAKER} (?:say|mention|talk about) "
    rf"(?P<active>.+?)"
    r"|(?:is|was|are) (?P<passive>.+?) (?:said|mentioned|discussed))\W*",
    re.IGNORECASE,
)
WHETHER_SAID = re.compile(
    rf"(?:does|do|did) {SPEAKER} (?:ever )?(?:say|mention) (?:the words? )?(?P<active>.+?)\W*",
    re.IGNORECASE,
)
WHILE_SAYING = re.compile(
    rf",? ?\b(?:when|while|as) {SPEAKER} (?:is )?{SAYS} (?P<words>[^?,]+),?", re.IGNORECASE
)
LANGUAGE_QUESTION = re.compile(r"\b(?:what|which) language\b", re.IGNORECASE)
MIN_SPOKEN_SIMILARITY = 85  # of 100; a transcript has slips
MAX_TEXT_FRAMES = 24
MAX_EVIDENCE_CHARACTERS = 12_000


async def _transcribe(session: ToolSession, video: Video) -> SpeechTranscript | None:
    if not video.sound or SpeechTool.name not in session.state.toolbox:
        return None
    (result,) = await session.call(SpeechTool.name, [{"file": video.name}])
    return result.value(SpeechTranscript)


def spoken_sentences(transcript: SpeechTranscript) -> list[QuotableSentence]:
    """Split a transcript into sentences. One that starts inside a segment has an estimated time."""
    sentences, position, text = [], 0, " ".join(each.text for each in transcript.segments)
    segments, offset = list(transcript.segments), 0
    for sentence in plain_sentences(text, Source(transcript.file)):
        position = max(position, text.find(sentence.text, position))
        while len(segments) > 1 and position > offset + len(segments[0].text):
            offset += len(segments.pop(0).text) + 1
        first = segments[0]
        time = first.start + (first.end - first.start) * (position - offset) / len(first.text)
        sentences.append(replace(sentence, source=replace(sentence.source, time=round(time, 1))))
        position += len(sentence.text)
    return sentences


async def resolve_spoken_moment(
    session: ToolSession, question: str, video: Video
) -> str | DerivedAnswer:
    """Replace "when she says X" in a question by its time, or say that X is not said."""
    match = WHILE_SAYING.search(question)
    if not match or not question[: match.start()].strip() + question[match.end() :].strip(" ?"):
        return question
    if (transcript := await _transcribe(session, video)) is None:
        return question
    if not (found := _find_words(match["words"], spoken_sentences(transcript))):
        return DerivedAnswer("", "not_found", (), f"{match['words'].strip()} is not heard")
    moment = (found[0].source.time or 0) + 0.5
    timed = f"{question[: match.start()]} at {moment:g} seconds {question[match.end() :]}"
    return timed.strip().replace(" ?", "?")


async def handle_speech(session: ToolSession, question: str, video: Video) -> GuidedFinding | None:
    """Answer from what is said, unless the question is about what is seen."""
    is_about_speech = not video.has_pictures or bool(ABOUT_SPEECH.search(question))
    if video.has_pictures and (ABOUT_TEXT.search(question) or ABOUT_SIGHT.search(question)):
        return None
    name = PurePath(video.name).name
    if not video.sound:
        silent = DerivedAnswer("", "not_found", (), f"{name} has no sound")
        is_asked = WHOLE_TRANSCRIPT.fullmatch(question) or WHEN_SAID.fullmatch(question)
        return GuidedFinding(derived=silent) if is_asked else None
    if (transcript := await _transcribe(session, video)) is None:
        if is_about_speech:  # a guess from the pictures would read as a finding about the sound
            raise UnavailableError(
                f"the sound of {name} could not be heard; see the warning, or turn on the speech "
                f"tool"
            )
        return None
    times = TimeReferences.parse(question, video)
    sentences = _within(spoken_sentences(transcript), times)
    if not sentences:
        absent = DerivedAnswer(
            "", "not_found", (Source(video.name),), f"No speech is heard in {name}"
        )
        return GuidedFinding(derived=absent) if is_about_speech else None
    if LANGUAGE_QUESTION.search(question) and is_about_speech:
        language = Locale("en").languages.get(transcript.language, transcript.language)
        detected = DerivedAnswer(
            language, "measured", (sentences[0].source,), "Whisper detected it"
        )
        return GuidedFinding(derived=detected)
    if answer := answer_from_speech(times.remaining_text, sentences):
        return GuidedFinding(_evidence(sentences, question), derived=answer, replaces_image=True)
    terms = set(query_terms(ABOUT_SPEECH.sub("", question)))
    best = rank_sentences(sentences, tuple(terms))[0]
    is_near = 2 * len(terms.intersection(search_terms(best.text))) > len(terms)
    if not (is_near or is_about_speech):
        return None
    if unsaid := await _answer_unsaid(session, times.remaining_text, sentences):
        # The pictures may show what is not said.
        if is_about_speech:
            return GuidedFinding(
                _evidence(sentences, question), derived=unsaid, replaces_image=True
            )
        return None
    quote = DerivedAnswer(best.text, "unchecked", (best.source,), "It is the closest sentence")
    guess = (guess_value(question, best) or quote) if is_near else None
    return GuidedFinding(
        _evidence(sentences, question), derived=guess, replaces_image=True, sources=(best.source,)
    )


async def _answer_unsaid(
    session: ToolSession, question: str, sentences: Sequence[QuotableSentence]
) -> DerivedAnswer | None:
    """Answer a question for a value whose subject is not said, or not in those words."""
    text, context = " ".join(each.text for each in sentences), session.state.context
    query = ValueQuery.parse(question)
    if not (query and is_english(text)) or ABOUT_SPEECH.search(question):
        return None
    ranked = rank_sentences(sentences, query_terms(question))
    other = answer_other_name(question, ranked)
    if not other and "name" in query.kinds:
        return None  # "What is the mood?" and "Who is the host?" are judgments
    tool = session.state.toolbox.get(DocumentSearchTool.name)
    if not isinstance(tool, DocumentSearchTool):
        return other
    stand_ins = await tool.backend.match_words(question, set(search_terms(text)), context)
    missing = [word for word, similar in stand_ins.items() if not similar]
    scores = await tool.backend.score(question, [ranked[0].text], context)
    if not (words := absent_words(question, missing, max(scores, default=0))):
        return other
    close = await tool.backend.find_paraphrases(question, sentences, context)
    if close != []:
        return answer_with_paraphrases(question, close) if close else other
    explanation = f"Nothing about {' or '.join(map(repr, words))} is said"
    if other and not PROPER_NAME.search(question):  # a name is easily misheard
        return DerivedAnswer("", "not_found", (), explanation)
    return DerivedAnswer("Not found in the text", "unchecked", (), explanation)


def answer_from_speech(
    question: str, sentences: Sequence[QuotableSentence]
) -> DerivedAnswer | None:
    """Answer a question that spoken sentences settle, or return None."""
    if WHOLE_TRANSCRIPT.fullmatch(question):
        text, sources = " ".join(s.text for s in sentences), tuple(s.source for s in sentences)
        return DerivedAnswer(text, "quoted", sources, "It is all that is said")
    if match := WHEN_SAID.fullmatch(question) or WHETHER_SAID.fullmatch(question):
        words = match["active"] or match["passive"]
        sources = tuple(each.source for each in _find_words(words, sentences))
        if match.re is WHEN_SAID and sources:
            return DerivedAnswer(
                f"at about {sources[0].time:g} seconds", "quoted", sources, "It is said then"
            )
        if sources:
            return DerivedAnswer("Yes", "quoted", sources, "It is said")
        # A name is easily misheard, and a topic may be put in other words.
        text = "No" if match.re is WHETHER_SAID else "never"
        return DerivedAnswer(text, "unchecked", (), "It is not in the transcript")
    return answer_from_quotes(question, sentences)


def _find_words(words: str, sentences: Sequence[QuotableSentence]) -> list[QuotableSentence]:
    """Return the sentences that have some words, or failing that, nearly have them."""
    phrase = re.sub(r"(?i)^(?:that|an?|the) ", "", words.strip(" .\"'“”‘’"))
    mention = MentionQuery("whether", phrase, exact=True, literal=True)
    return [each for each in sentences if mention.count_in(each.text)] or [
        each
        for each in sentences
        if len(phrase.split()) > 2
        and len(each.text) >= len(phrase)
        and fuzz.partial_ratio(phrase.lower(), each.text.lower()) >= MIN_SPOKEN_SIMILARITY
    ]


def _within(sentences: list[QuotableSentence], times: TimeReferences) -> list[QuotableSentence]:
    starts = [each.source.time or 0 for each in sentences]
    spans = zip(sentences, starts, [*starts[1:], float("inf")], strict=False)
    windows = [times.window] if times.window else [(moment, moment) for moment in times.moments]
    return [
        s
        for s, start, end in spans
        if not windows or any(start <= b and end > a for a, b in windows)
    ]


def _evidence(sentences: Sequence[QuotableSentence], question: str) -> str:
    """List as many sentences as fit, the most relevant first, in the order that they are said."""
    chosen, length = [], 0
    for sentence in rank_sentences(sentences, query_terms(question)):
        if (length := length + len(sentence.text)) <= MAX_EVIDENCE_CHARACTERS:
            chosen.append(sentence)
    chosen.sort(key=lambda each: each.source.time or 0)
    return "\n".join(["What is said:", *(f"[{s.source.time:g} s] {s.text}" for s in chosen)])


async def handle_screen_text(clip: VideoContext, question: str) -> GuidedFinding | None:
    """Search the text in a video's distinct frames as a document's pages.

    Unless the question is about text, only frames that look like slides or screens are read.
    """
    is_about_text = bool(ABOUT_TEXT.search(question))
    if TextRecognitionTool.name not in clip.session.state.toolbox or (
        ABOUT_SIGHT.search(question) and not is_about_text
    ):
        return None

    def choose() -> list[int]:
        indices = [clip.index_at(moment) for moment in clip.query.times.moments]
        glance = clip.video.get_frames(indices or sample_evenly(clip.frames_in_range, 5))
        if not (is_about_text or any(looks_printed(frame.pixels()) for frame in glance)):
            return []
        return indices or choose_still_frames(clip.video, clip.frames_in_range, MAX_TEXT_FRAMES)

    if not (frames := clip.register_frames(await asyncio.to_thread(choose))):
        return None
    finding = await handle_document(
        clip.session, replace(clip.query.image_query, images=tuple(frames))
    )
    # Only some frames were read, so nothing can be said to be absent.
    return None if finding and finding.derived and finding.derived.basis == "not_found" else finding
