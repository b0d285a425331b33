"""Measures the default CPU agent's accuracy on two real videos and clips made from them.

    python perf/video_questions.py FOLDER [--only TEXT]

FOLDER contains bottles.mp4 and cars.mp4 (Intel's sample videos). The questions and their answers
are model-written, from one frame per second. An answer is correct if it matches the expected
pattern.
"""

from __future__ import annotations

import argparse
import re
import tempfile
import time
from pathlib import Path

import av
from PIL import Image as PIL

from openvlharness import build_agent

QUESTIONS = [
    ("bottles", "How many bottles are there at 3, 9 and 20 seconds?", r"3\D+2\D+1"),
    ("bottles", "How many bottles are there at 3 seconds?", r"^(3|three)\b"),
    ("bottles", "How many bottles are there at 9 seconds?", r"^(2|two)\b"),
    ("bottles", "How many bottles are there at 20 seconds?", r"^(1|one)\b"),
    ("bottles", "At 0:26, how many bottles are on the table?", r"^(2|two)\b"),
    ("bottles", "How many bottles are left at the end?", r"^(3|three)\b"),
    ("bottles", "Are there more bottles at 15 s than at 34 s?", r"^yes"),
    ("bottles", "Which bottle is taken first?", r"left"),
    ("bottles", "Which bottle is taken last?", r"right"),
    ("bottles", "When is the first bottle removed?", r"(?<![\d.])(6(\.\d)?|7(\.[0-5])?) s"),
    ("bottles", "Which way does the left bottle move in the first 8 seconds?", r"\bup"),
    ("bottles", "What colour are the caps?", r"blue"),
    ("bottles", "What happens in this video?", r"bottle"),
    ("bottles", "How long is the video?", r"39\.9|40"),
    ("cars", "Which way does the first car move?", r"\bup"),
    ("cars", "Which way does the red car go?", r"\bup"),
    ("cars", "In which direction does the last car drive?", r"\bdown"),
    ("cars", "How many cars pass?", r"^(4|four)\b"),
    ("cars", "How many cars are there at 17 seconds?", r"^(2|two)\b"),
    ("cars", "Is there a car at 11 seconds?", r"^no"),
    ("cars", "When does the first car appear?", r"(?<![\d.])(4\.[5-9]|5(\.[0-5])?) s"),
    ("cars", "Which way does the car move between 25 and 29 seconds?", r"^(?!.*\bup).*\bdown"),
    ("bottles", "Is the camera moving?", r"^no"),
    ("sideways", "Which way does the car move?", r"left"),
    ("sideways", "Does the car move to the right?", r"^no"),
    ("mirrored", "Which bottle is taken first?", r"right"),
]
# The source, its first and last second, and how each frame is turned.
MADE = {
    "sideways": ("cars", 4, 9, PIL.Transpose.ROTATE_90),
    "mirrored": ("bottles", 4, 9, PIL.Transpose.FLIP_LEFT_RIGHT),
}


def make_clips(source: Path, start: float, stop: float, turn: PIL.Transpose, path: Path) -> None:
    with av.open(str(source)) as given, av.open(str(path), "w") as made:
        frames = (f for f in given.decode(video=0) if start <= f.time < stop)
        pictures = [frame.to_image().transpose(turn) for frame in frames]
        stream = made.add_stream("libx264", round(len(pictures) / (stop - start)))
        stream.width, stream.height = pictures[0].size
        for picture in pictures:
            made.mux(stream.encode(av.VideoFrame.from_image(picture)))
        made.mux(stream.encode())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--only", default="", help="a pattern of clips or questions")
    args, right = parser.parse_args(), []
    with tempfile.TemporaryDirectory() as folder, build_agent() as agent:
        for clip, question, expected in QUESTIONS:
            if not re.search(args.only, f"{clip} {question}"):
                continue
            path = (Path(folder) if clip in MADE else args.folder) / f"{clip}.mp4"
            if clip in MADE and not path.exists():
                source, *how = MADE[clip]
                make_clips(args.folder / f"{source}.mp4", *how, path)
            started = time.process_time()
            answer = agent.ask(path, question)
            right.append(bool(re.search(expected, answer.text, re.IGNORECASE)))
            mark, seconds = "right" if right[-1] else "WRONG", time.process_time() - started
            print(f"{mark} {seconds:5.1f} CPU s  {clip}: {question} {answer.text!r}", flush=True)
    print(f"{sum(right)} of {len(right)} are right")


if __name__ == "__main__":
    main()
