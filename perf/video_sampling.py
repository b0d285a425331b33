"""Measures the cost of sampling 32 frames from a one-hour video, against a six-minute one.

    python perf/video_sampling.py

Both are H.264 at 640x360 and 25 frames per second, with a key frame every 250 frames (x264's
default). One group of pictures is encoded and then repeated. Each video is sampled in a new
process.
"""

from __future__ import annotations

import argparse
import json
import os
import resource
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import av
import numpy as np

from openvlharness.media.pixel_cache import PixelCache
from openvlharness.media.video_file import open_video

FPS, GROUP = 25, 250
MINUTES = (6, 60)
MOST_CPU_RATIO, MOST_MEMORY_RATIO = 2.0, 1.15


def encode_group(path: Path) -> None:
    rows, columns = np.indices((360, 640))
    texture = np.stack([rows + columns, (rows // 20 + columns // 20) * 37, columns // 3], axis=-1)
    with av.open(str(path), "w") as container:
        stream = container.add_stream("libx264", FPS, {"preset": "veryfast", "sc_threshold": "0"})
        stream.width, stream.height, stream.codec_context.gop_size = 640, 360, GROUP
        for index in range(GROUP):
            pixels = np.roll(texture.astype(np.uint8), 2 * index, axis=1)
            container.mux(stream.encode(av.VideoFrame.from_ndarray(pixels, "rgb24")))
        container.mux(stream.encode())


def write_repeated_video(group: Path, path: Path, minutes: int) -> None:
    with av.open(str(group)) as source, av.open(str(path), "w") as container:
        original = source.streams.video[0]
        stream, unit = container.add_stream_from_template(original), original.time_base
        packets = [(bytes(p), p.pts, p.dts, p.is_keyframe) for p in source.demux() if p.size]
        step = round(1 / FPS / unit)
        for turn in range(minutes * 60 * FPS // GROUP):
            for data, pts, dts, is_key in packets:
                packet, shift = av.Packet(data), turn * GROUP * step
                packet.stream, packet.time_base, packet.is_keyframe = stream, unit, is_key
                packet.pts, packet.dts, packet.duration = pts + shift, dts + shift, step
                container.mux(packet)


def sample(path: Path) -> None:
    """Writing any file is made an error, so that nothing can reach the disk."""
    resource.setrlimit(resource.RLIMIT_FSIZE, (0, 0))
    started = time.process_time()
    video = open_video(path, path.name, PixelCache())
    sizes = {frame.pixels().size for frame in video.frames}
    seconds = time.process_time() - started
    assert (len(video.frames), sizes) == (32, {(640, 360)})
    status = Path("/proc/self/status").read_text()  # ru_maxrss would carry the parent's peak over
    print(json.dumps([seconds, int(status.split("VmHWM:")[1].split()[0]) / 1024]))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=3)
    parser.add_argument("--sample", type=Path, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.sample:
        sample(args.sample)
        return 0
    costs = []
    with tempfile.TemporaryDirectory() as folder:
        encode_group(group := Path(folder, "group.mp4"))
        for minutes in MINUTES:
            write_repeated_video(group, clip := Path(folder, f"{minutes}.mp4"), minutes)
            command = [sys.executable, "-B", __file__, "--sample", os.fspath(clip)]
            runs = [json.loads(subprocess.check_output(command)) for _ in range(args.runs)]
            costs.append([statistics.median(column) for column in zip(*runs, strict=True)])
            print(f"{minutes:2} minutes: {costs[-1][0]:.2f} CPU s, peak {costs[-1][1]:.0f} MB")
    cpu, memory = np.divide(costs[1], costs[0])
    print(f"ratio: {cpu:.2f} in CPU time, {memory:.2f} in memory; no file was written")
    return int(cpu > MOST_CPU_RATIO or memory > MOST_MEMORY_RATIO)


if __name__ == "__main__":
    sys.exit(main())
