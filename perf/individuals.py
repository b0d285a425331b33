"""Counts the people in a video of six who come to a table in turn, and in cuts of it.

    python perf/individuals.py DATA/video/visitors.mp4

The video is Intel's one-by-one-person-detection.mp4 (CC BY 4.0). The entries are model-labelled.
"""

import sys
import tempfile
import time
from pathlib import Path

import av
from PIL import ImageOps

from openvlharness import build_agent

ENTRIES = (6, 22, 50, 74, 92, 123.5)
# The stretches that are joined, whether they are mirrored, and how many people they show.
CUTS = {
    "the second half, mirrored": ([(71, 139)], True, 3),
    "the first two": ([(0, 48)], False, 2),
    "one comes twice, in two halves of a visit": ([(20, 33), (47, 71), (33, 48)], False, 2),
    "two in black, with no gap": ([(20, 36), (78, 90)], False, 2),
}


def write_cut(source, stretches, mirrored, path):
    with av.open(str(path), "w") as made:
        stream = made.add_stream("libx264", 10, {"preset": "ultrafast"})
        stream.width, stream.height = 768, 432
        for start, stop in stretches:
            with av.open(source) as given:
                for frame in (f for f in given.decode(video=0) if start <= f.time < stop):
                    picture = ImageOps.mirror(frame.to_image()) if mirrored else frame.to_image()
                    made.mux(stream.encode(av.VideoFrame.from_image(picture)))
        made.mux(stream.encode())


def main():
    source = sys.argv[1]
    with tempfile.TemporaryDirectory() as folder, build_agent() as agent:

        def ask(path, question, expected):
            started, answer = time.process_time(), agent.ask(path, question)
            seconds = time.process_time() - started
            print(f"{question} {answer} ({answer.basis}; expected {expected}; {seconds:.0f} CPU s)")

        ask(source, "How many people pass?", 6)
        ask(source, "When does the man in the grey shirt appear?", ENTRIES[-1])
        print("entries:", [row.entry for row in agent.track(source, "person")], "expected", ENTRIES)
        for number, (name, (stretches, mirrored, people)) in enumerate(CUTS.items()):
            write_cut(source, stretches, mirrored, path := Path(folder, f"{number}.mp4"))
            print(f"{name}:", end=" ")
            ask(path, "How many people pass?", people)


if __name__ == "__main__":
    main()
