"""SAM 3 through a video, from phrases or from clicks and boxes; and the last two in one image."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image as PIL

from openvlharness.backends.objects.sam3 import prepared, tokens
from openvlharness.backends.objects.sam_seeds import bounds, check_seed, outlined
from openvlharness.backends.pretrained import Pretrained, read_whole, release_freed_memory
from openvlharness.context import Context
from openvlharness.media.detections import Detections
from openvlharness.media.image import Image
from openvlharness.media.masks import Mask
from openvlharness.media.tracks import Seed, Sighting, Track, Tracks
from openvlharness.media.video.clip import Video
from openvlharness.models.hardware import best_dtype
from openvlharness.models.weights import Weights

BOX_CORNERS = [2, 3]  # the labels that make two points a box
PRESENT = 0.5

# A frame's position, and what it shows of each object, which is a target and a number.
Step = tuple[int, dict[tuple[int, int], Sighting]]


class Sam3Video:
    """Its tracks always have masks. It sees each of the frames that it is given."""

    def __init__(
        self, weights: Weights, model: str = "facebook/sam3", *, device: str = "auto"
    ) -> None:
        self._model = model
        self._by_phrase = Pretrained(weights, model, device, _ByPhrase)
        self._by_seed = Pretrained(weights, model, device, _BySeed)

    async def outline(self, image: Image, seeds: Sequence[Seed], context: Context) -> Detections:
        for seed in seeds:
            check_seed(seed, image.size)
        start = partial(_BySeed.steps, images=[image], first=0, seeds=dict(enumerate(seeds)))
        steps = await _all_of(self._by_seed, start, context) if seeds else []
        seen = [steps[0][1].get((number, 0)) for number in range(len(seeds))]
        nothing = Mask(*image.size, (image.width * image.height,))
        found = [(each.mask or nothing, each.score) if each else (nothing, 0.0) for each in seen]
        return outlined(image, seeds, found, self._model)

    async def track(
        self,
        video: Video,
        frames: Sequence[int],
        targets: Sequence[str | Seed],
        context: Context,
        *,
        masks: bool = False,
    ) -> Tracks:
        targets = list(dict.fromkeys(targets))
        phrases = {n: target for n, target in enumerate(targets) if isinstance(target, str)}
        seeded: dict[int, dict[int, Seed]] = defaultdict(dict)
        for number, target in enumerate(targets):
            if isinstance(target, Seed):
                check_seed(target, video.frame(target.frame).size)
                seeded[target.frame][number] = target
        frames = sorted({*frames, *seeded})
        images, steps = video.pick(frames), []
        if phrases and frames:
            search = partial(_ByPhrase.steps, images=images, phrases=phrases)
            steps += await _all_of(self._by_phrase, search, context)
        for frame, seeds in seeded.items():
            follow = partial(_BySeed.steps, images=images, first=frames.index(frame), seeds=seeds)
            steps += await _all_of(self._by_seed, follow, context)
        objects: dict[tuple[int, int], dict[int, Sighting]] = defaultdict(dict)
        for position, sightings in sorted(steps, key=lambda step: step[0]):
            for key, sighting in sightings.items():
                objects[key][frames[position]] = sighting
        labels = [target if isinstance(target, str) else target.label for target in targets]
        tracks = (
            Track(n, labels[key[0]], objects[key]) for n, key in enumerate(sorted(objects), 1)
        )
        return Tracks(video, tuple(frames), tuple(tracks), self._model)


async def _all_of(
    network: Pretrained[Any], start: Callable[[Any], Iterator[Step]], context: Context
) -> list[Step]:
    """A turn for each frame, so that others get theirs and a cancelled question stops."""
    steps, done = await network.run(start, context), []
    while step := await network.run(lambda held: held.advance(steps), context):
        done.append(step)
    release_freed_memory()
    return done


class _Frames:
    """What a session reads its frames from. Prepared ahead, a thousand would take 12 GB."""

    def __init__(self, images: Sequence[Image], side: int, dtype: Any) -> None:
        self._images, self._side, self._dtype = images, side, dtype

    def __len__(self) -> int:
        return len(self._images)

    def __getitem__(self, position: int) -> Any:
        return prepared(self._images[position], self._side).to(self._dtype)


class _Network:
    """The library's processors are left out, since they need torchvision."""

    def __init__(self, kind: Any, folder: Path, device: str) -> None:
        import torch

        self._dtype = best_dtype(device) if device.startswith("cuda") else torch.float32
        self._model = read_whole(kind, folder, dtype=self._dtype).to(device)
        self._device, self._side = device, int(self._model.config.image_size)

    def advance(self, steps: Iterator[Step]) -> Step | None:
        import torch

        with torch.inference_mode():
            return next(steps, None)

    def _session(self, kind: Any, images: Sequence[Image]) -> Any:
        width, height = images[0].size
        session = kind(None, height, width, inference_device=self._device, dtype=self._dtype)
        session.processed_frames = _Frames(images, self._side, self._dtype)
        return session


class _ByPhrase(_Network):
    def __init__(self, folder: Path, device: str) -> None:
        from transformers import AutoTokenizer, Sam3VideoModel

        super().__init__(Sam3VideoModel, folder, device)
        self._tokenizer = AutoTokenizer.from_pretrained(folder)

    def steps(self, images: Sequence[Image], phrases: dict[int, str]) -> Iterator[Step]:
        from transformers import Sam3VideoInferenceSession

        session, targets = self._session(Sam3VideoInferenceSession, images), {}
        for number, phrase in phrases.items():
            text = tokens(self._tokenizer, phrase).to(self._device)
            targets[prompt := session.add_prompt(phrase)] = number
            session.prompt_input_ids[prompt] = text["input_ids"]
            session.prompt_attention_masks[prompt] = text["attention_mask"]
        for output in self._model.propagate_in_video_iterator(session):
            hidden = {*(output.suppressed_obj_ids or ()), *session.hotstart_removed_obj_ids}
            image, seen = images[output.frame_idx], {}
            for number, logits in output.obj_id_to_mask.items():
                prompt = session.obj_id_to_prompt_id.get(number)  # gone once it is removed
                if number in hidden or prompt is None:
                    continue
                if sighting := _sighting(logits[0], output.obj_id_to_score[number], image):
                    seen[targets[prompt], int(number)] = sighting
            yield output.frame_idx, seen


class _BySeed(_Network):
    def __init__(self, folder: Path, device: str) -> None:
        from transformers import Sam3TrackerVideoModel

        super().__init__(Sam3TrackerVideoModel, folder, device)

    def steps(self, images: Sequence[Image], first: int, seeds: dict[int, Seed]) -> Iterator[Step]:
        """From the frame at `first` to the end, and then from there back to the start."""
        import torch
        from transformers import Sam3TrackerVideoInferenceSession

        session = self._session(Sam3TrackerVideoInferenceSession, images)
        for number, seed in seeds.items():
            points = np.reshape([*(seed.box or ()), *np.ravel(seed.points)], (-1, 2))
            labels = [*(BOX_CORNERS if seed.box else ()), *seed.point_labels]
            scaled = points * self._side / images[first].size
            inputs = {
                "point_coords": torch.tensor(scaled, dtype=torch.float32)[None, None],
                "point_labels": torch.tensor(labels, dtype=torch.int32)[None, None],
            }
            session.add_point_inputs(session.obj_id_to_idx(number), first, inputs)
        session.obj_with_new_inputs = list(seeds)
        for position in (*range(first, len(images)), *range(first - 1, -1, -1)):
            output = self._model(session, frame_idx=position, reverse=position < first)
            scores = output.object_score_logits.float().sigmoid().flatten().tolist()
            rows = zip(output.object_ids, output.pred_masks, scores, strict=True)
            yield (
                position,
                {
                    (number, 0): sighting
                    for number, logits, score in rows
                    if score > PRESENT
                    and (sighting := _sighting(logits[0], score, images[position]))
                },
            )


def _sighting(logits: Any, score: float, image: Image) -> Sighting | None:
    grid = PIL.fromarray(logits.float().cpu().numpy())
    mask = Mask.from_array(np.asarray(grid.resize(image.size, PIL.Resampling.BILINEAR)) > 0)
    return Sighting(bounds(mask), float(score), mask) if mask.area else None
