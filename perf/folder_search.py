"""Measures folder image search: top-1 accuracy on cropped photos, and the index's speed-up.

    python perf/folder_search.py ../shared/data/coco/images [--crops 3] [--seed 0]

A crop has half its photo's width and height, at a random position, and is re-encoded as JPEG. Exits
with 1 if fewer than 95% of the crops rank their photo first.
"""

import argparse
import asyncio
import io
import random
import sys
import tempfile
import time
from pathlib import Path

from PIL import Image

from openvlharness.backends.embedding import Dinov2Embedder, resize_for_embedding
from openvlharness.backends.web.folder import FolderIndex
from openvlharness.context import Context
from openvlharness.models.weights import WeightsManager

TARGET = 0.95


def random_crop(path, chance):
    with Image.open(path) as photo:
        width, height = photo.width // 2, photo.height // 2
        left, top = chance.randint(0, width), chance.randint(0, height)
        buffer = io.BytesIO()
        photo.convert("RGB").crop((left, top, left + width, top + height)).save(buffer, "JPEG")
    return Image.open(buffer)


async def measure(args, store):
    chance, context = random.Random(args.seed), Context()
    photos = sorted(args.folder.glob("*.jpg"))
    crops = [(path.name, random_crop(path, chance)) for path in photos for _ in range(args.crops)]
    embedder, probe = Dinov2Embedder(WeightsManager(), args.model, "cpu"), crops[0][1]
    await embedder.embed([resize_for_embedding(probe)], context)  # so that loading is not timed

    seconds = []
    for _ in ("first search", "from the index on disk"):
        index, started = FolderIndex(args.folder, embedder, store), time.process_time()
        await index.rank(probe, context)
        seconds.append(time.process_time() - started)
    ranks = [
        [path for path, _ in await index.rank(crop, context)].index(name) for name, crop in crops
    ]
    for top in (1, 3):
        found = sum(rank < top for rank in ranks)
        print(f"in the first {top}: {found} of {len(ranks)} crops ({found / len(ranks):.1%})")
    print(f"first search of {len(photos)} photos: {seconds[0]:.1f} CPU s")
    print(
        f"with the index on disk: {seconds[1]:.2f} CPU s ({seconds[0] / seconds[1]:.0f} times less)"
    )
    return ranks.count(0) / len(ranks) >= TARGET


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path)
    parser.add_argument("--crops", type=int, default=3, help="for each photo")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--model", default="facebook/dinov2-small")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as store:
        sys.exit(0 if asyncio.run(measure(args, Path(store))) else 1)


if __name__ == "__main__":
    main()
