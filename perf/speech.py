"""Word error rate, cost and memory of speech recognition, and what it makes of silence and tones.

    python perf/speech.py ROWS.jsonl [--model NAME] [--long]

Each row has an `image`, which is a sound file, and its transcript as `answers`. Both texts go
through Whisper's English normalizer. `--long` also compares the peak memory of six and of sixty
minutes, each with one of the rows' clips every five minutes and noise between.
"""

import argparse
import json
import subprocess
import sys
import tempfile
import time
import wave
from pathlib import Path

import numpy as np
from rapidfuzz.distance import Levenshtein

from openvlharness import build_agent
from openvlharness.media.sound import SAMPLE_RATE, SoundTrack, encode_wav

PEAK_MEMORY = (
    "import resource, sys; from openvlharness import build_agent;"
    "(heard,) = build_agent({'cache': 'off'}).read(sys.argv[1]);"
    "print(len(heard.segments), 'segments,', resource.getrusage(0).ru_maxrss // 1024, 'MB')"
)


def samples_of(path):
    return np.concatenate(list(SoundTrack(path, path.name, "").samples([])))


def compare_memory(paths):
    for minutes in (6, 60):
        with tempfile.NamedTemporaryFile(suffix=".wav") as file:
            with wave.open(file.name, "wb") as writer:
                writer.setparams((1, 2, SAMPLE_RATE, 0, "NONE", ""))
                for minute in range(minutes):
                    sound = np.random.default_rng(minute).normal(0, 0.002, 60 * SAMPLE_RATE)
                    if minute % 5 == 0:
                        speech = samples_of(paths[minute % len(paths)])
                        sound[: len(speech)] += speech
                    writer.writeframes((sound * 32767).astype("<i2").tobytes())
            print(f"{minutes} minutes:", end=" ", flush=True)
            subprocess.run([sys.executable, "-c", PEAK_MEMORY, file.name], check=True)


def main():
    from transformers.models.whisper.english_normalizer import EnglishTextNormalizer

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rows", type=Path)
    parser.add_argument("--model")
    parser.add_argument("--long", action="store_true")
    args, normalize = parser.parse_args(), EnglishTextNormalizer({})
    rows = [json.loads(line) for line in args.rows.read_text().splitlines()]
    paths = [args.rows.parent / row["image"] for row in rows]
    with build_agent(
        {"cache": "off", "services": {"tools": {"speech": {"model": args.model}}}}
    ) as agent:
        agent.read(paths[0])
        started = time.process_time()
        heard = agent.read(paths)
        cost = (
            (time.process_time() - started) * SAMPLE_RATE / sum(len(samples_of(p)) for p in paths)
        )
        wanted = [normalize(row["answers"][0]).split() for row in rows]
        errors = sum(map(Levenshtein.distance, wanted, (normalize(h.text).split() for h in heard)))
        print(f"WER {errors / sum(map(len, wanted)):.1%}, {cost:.2f} CPU s a second of sound")
        seconds = np.arange(600 * SAMPLE_RATE) / SAMPLE_RATE
        tone = 0.3 * np.sin(2 * np.pi * 440 * seconds)
        noise = np.random.default_rng(0).normal(0, 0.1, len(tone))
        others = {
            "silence": 0 * tone,
            "a tone": tone,
            "beeps": tone * (seconds % 1 < 0.3),
            "noise": noise,
        }
        for name, sound in others.items():
            print(f"ten minutes of {name}: {agent.read(encode_wav(sound))[0].text!r}")
    if args.long:
        compare_memory(paths)


if __name__ == "__main__":
    main()
