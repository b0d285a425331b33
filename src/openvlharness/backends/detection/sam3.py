"""SAM 3: detection, segmentation and video tracking from phrases, points or boxes."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray
from PIL import Image as PIL

from openvlharness.backends.pretrained import (
    LruCache,
    PretrainedModel,
    load_pretrained_strict,
    release_freed_memory,
)
from openvlharness.backends.protocols import check_object_prompt, detections_from_masks
from openvlharness.base.text import replace_surrogates
from openvlharness.context import Context
from openvlharness.media.detections import Detections, RleMask
from openvlharness.media.geometry import as_boxes
from openvlharness.media.image import Image
from openvlharness.media.video import (
    ObjectPrompt,
    ObjectTrack,
    TrackObservation,
    Video,
    VideoTracks,
)
from openvlharness.models.weights import WeightsManager, best_dtype

Postprocessing = Literal["standard", "paper"]

SCORE_THRESHOLD = 0.5
MASK_OVERLAP_THRESHOLD = 0.3  # of the smaller mask
MAX_TEXT_TOKENS = 32
MAX_CACHED_IMAGES = 2  # some hundred megabytes each
BOX_CORNER_LABELS = [2, 3]  # the point labels that mark the two corners of a box
PRESENCE_THRESHOLD = 0.5

FrameResult = tuple[int, dict[tuple[int, int], TrackObservation]]
"""A frame's position, and its observations by target index and object number."""


class Sam3Detector:
    """An open-vocabulary detector that runs SAM 3, and returns masks with its boxes.

    With "standard" postprocessing, a score is multiplied by the probability that the object is
    present at all. "paper" omits that factor, which raises recall and lowers precision, and then
    drops masks that overlap better ones.
    """

    def __init__(
        self,
        weights: WeightsManager,
        model: str = "facebook/sam3",
        *,
        threshold: float = SCORE_THRESHOLD,
        postprocessing: Postprocessing = "standard",
        device: str = "auto",
    ) -> None:
        self._model = model
        self._threshold = threshold
        self._paper = postprocessing == "paper"
        self._network = PretrainedModel(weights, model, device, _Sam3ImageNetwork)

    async def detect(self, image: Image, phrase: str, context: Context) -> Detections:
        def run(network: _Sam3ImageNetwork) -> Detections:
            return self._postprocess(network.predict(image, phrase), image, phrase)

        return await self._network.run(run, context)

    def _postprocess(self, queries: _Sam3Predictions, image: Image, phrase: str) -> Detections:
        scores = queries.scores.astype(np.float64) * (1 if self._paper else queries.presence)
        boxes, labels = as_boxes(queries.boxes * (image.size * 2)), (phrase,) * len(scores)
        candidates = Detections(image, phrase, boxes, scores, labels, model=self._model)
        masks: dict[int, RleMask] = {}
        for row in np.argsort(-scores, kind="stable").tolist():
            if scores[row] <= self._threshold:
                break
            mask = _resize_mask(queries.masks[row], image, threshold=0.5)
            if not (self._paper and any(_is_duplicate_mask(mask, kept) for kept in masks.values())):
                masks[row] = mask
        guess = None if masks else candidates[[int(scores.argmax())]]
        return replace(candidates[list(masks)], masks=tuple(masks.values()), best_guess=guess)


def _resize_mask(grid: NDArray[np.float32], image: Image, threshold: float) -> RleMask:
    resized = PIL.fromarray(grid).resize(image.size, PIL.Resampling.BILINEAR)
    return RleMask.from_array(np.asarray(resized) > threshold)


def _is_duplicate_mask(a: RleMask, b: RleMask) -> bool:
    return a.intersection_area(b) > MASK_OVERLAP_THRESHOLD * min(a.area, b.area)


@dataclass(frozen=True)
class _Sam3Predictions:
    """SAM 3's raw output: a normalised box, a score and mask probabilities for each query."""

    boxes: NDArray[np.float32]
    scores: NDArray[np.float32]
    masks: NDArray[np.float32]
    presence: float


class _Sam3ImageNetwork:
    """A loaded SAM 3 image model, with a cache of recent image embeddings."""

    def __init__(self, folder: Path, device: str) -> None:
        import torch
        from transformers import AutoTokenizer, Sam3Model

        self._tokenizer = AutoTokenizer.from_pretrained(folder)
        self._model = load_pretrained_strict(Sam3Model, folder, dtype=torch.float32).to(device)
        self._device, self._dtype = device, best_dtype(device)
        self._embeddings: LruCache[Any] = LruCache(MAX_CACHED_IMAGES)

    def predict(self, image: Image, phrase: str) -> _Sam3Predictions:
        import torch

        text = tokenize_phrase(self._tokenizer, phrase).to(self._device)
        autocast = torch.autocast("cuda", self._dtype, enabled=self._device.startswith("cuda"))
        with torch.inference_mode(), autocast:
            output = self._model(
                vision_embeds=self._embeddings.get(image, self._encode),
                input_ids=text["input_ids"],
                attention_mask=text["attention_mask"],
            )
        scores, masks, presence = (
            logits[0].float().sigmoid().cpu().numpy()
            for logits in (output.pred_logits, output.pred_masks, output.presence_logits)
        )
        release_freed_memory()
        boxes = output.pred_boxes[0].float().cpu().numpy()
        return _Sam3Predictions(boxes, scores, masks, presence.item())

    def _encode(self, image: Image) -> Any:
        side = self._model.config.vision_config.backbone_config.image_size
        pixels = preprocess_image(image, side)[None].to(self._device)
        return self._model.get_vision_features(pixel_values=pixels)


def tokenize_phrase(tokenizer: Any, phrase: str) -> Any:
    return tokenizer(
        replace_surrogates(phrase),
        padding="max_length",
        truncation=True,
        max_length=MAX_TEXT_TOKENS,
        return_tensors="pt",
    )


def preprocess_image(image: Image, side: int) -> Any:
    """Resize and normalise an image as SAM 3's processor does, without needing torchvision."""
    import torch

    square = image.pixels().resize((side, side), PIL.Resampling.BILINEAR)
    return torch.from_numpy(np.asarray(square, np.float32) / 127.5 - 1).permute(2, 0, 1)


class Sam3VideoTracker:
    """A tracker and prompted segmenter that runs SAM 3 on every given frame, always with masks."""

    def __init__(
        self, weights: WeightsManager, model: str = "facebook/sam3", *, device: str = "auto"
    ) -> None:
        self._model = model
        self._text_network = PretrainedModel(weights, model, device, _TextPromptNetwork)
        self._point_network = PretrainedModel(weights, model, device, _PointPromptNetwork)

    async def outline(
        self, image: Image, seeds: Sequence[ObjectPrompt], context: Context
    ) -> Detections:
        for prompt in seeds:
            check_object_prompt(prompt, image.size)
        prompts = dict(enumerate(seeds))
        start = partial(_PointPromptNetwork.steps, images=[image], first=0, prompts=prompts)
        steps = await _propagate(self._point_network, start, context) if seeds else []
        observed = [steps[0][1].get((number, 0)) for number in range(len(seeds))]
        empty = RleMask(*image.size, (image.width * image.height,))
        found = [(each.mask or empty, each.score) if each else (empty, 0.0) for each in observed]
        return detections_from_masks(image, seeds, found, self._model)

    async def track(
        self,
        video: Video,
        frames: Sequence[int],
        targets: Sequence[str | ObjectPrompt],
        context: Context,
        *,
        masks: bool = False,
    ) -> VideoTracks:
        targets = list(dict.fromkeys(targets))
        phrases = {n: target for n, target in enumerate(targets) if isinstance(target, str)}
        prompts_by_frame: dict[int, dict[int, ObjectPrompt]] = defaultdict(dict)
        for number, target in enumerate(targets):
            if isinstance(target, ObjectPrompt):
                check_object_prompt(target, video.frame(target.frame).size)
                prompts_by_frame[target.frame][number] = target
        frames = sorted({*frames, *prompts_by_frame})
        images, steps = video.get_frames(frames), []
        if phrases and frames:
            search = partial(_TextPromptNetwork.steps, images=images, phrases=phrases)
            steps += await _propagate(self._text_network, search, context)
        for frame, prompts in prompts_by_frame.items():
            first = frames.index(frame)
            follow = partial(_PointPromptNetwork.steps, images=images, first=first, prompts=prompts)
            steps += await _propagate(self._point_network, follow, context)
        objects: dict[tuple[int, int], dict[int, TrackObservation]] = defaultdict(dict)
        for position, observations in sorted(steps, key=lambda step: step[0]):
            for key, observation in observations.items():
                objects[key][frames[position]] = observation
        labels = [target if isinstance(target, str) else target.label for target in targets]
        tracks = (
            ObjectTrack(n, labels[key[0]], objects[key]) for n, key in enumerate(sorted(objects), 1)
        )
        return VideoTracks(video, tuple(frames), tuple(tracks), model=self._model)


async def _propagate(
    network: PretrainedModel[Any], start: Callable[[Any], Iterator[FrameResult]], context: Context
) -> list[FrameResult]:
    """Run a video network one frame at a time, so that other calls and cancellation get in."""
    steps, results = await network.run(start, context), []
    while step := await network.run(lambda loaded: loaded.advance(steps), context):
        results.append(step)
    release_freed_memory()
    return results


class _LazyFrames:
    """Video frames that are preprocessed on access, since a thousand would take 12 GB."""

    def __init__(self, images: Sequence[Image], side: int, dtype: Any) -> None:
        self._images, self._side, self._dtype = images, side, dtype

    def __len__(self) -> int:
        return len(self._images)

    def __getitem__(self, position: int) -> Any:
        return preprocess_image(self._images[position], self._side).to(self._dtype)


class _Sam3VideoNetwork:
    """Base class of SAM 3's video networks, which avoids the processors that need torchvision."""

    def __init__(self, library_class: Any, folder: Path, device: str) -> None:
        import torch

        self._dtype = best_dtype(device) if device.startswith("cuda") else torch.float32
        self._model = load_pretrained_strict(library_class, folder, dtype=self._dtype).to(device)
        self._device, self._side = device, int(self._model.config.image_size)

    def advance(self, steps: Iterator[FrameResult]) -> FrameResult | None:
        import torch

        with torch.inference_mode():
            return next(steps, None)

    def _session(self, library_class: Any, images: Sequence[Image]) -> Any:
        width, height = images[0].size
        session = library_class(
            None, height, width, inference_device=self._device, dtype=self._dtype
        )
        session.processed_frames = _LazyFrames(images, self._side, self._dtype)
        return session


class _TextPromptNetwork(_Sam3VideoNetwork):
    """SAM 3's video model, which tracks every instance of a phrase."""

    def __init__(self, folder: Path, device: str) -> None:
        from transformers import AutoTokenizer, Sam3VideoModel

        super().__init__(Sam3VideoModel, folder, device)
        self._tokenizer = AutoTokenizer.from_pretrained(folder)

    def steps(self, images: Sequence[Image], phrases: dict[int, str]) -> Iterator[FrameResult]:
        from transformers import Sam3VideoInferenceSession

        session, targets = self._session(Sam3VideoInferenceSession, images), {}
        for number, phrase in phrases.items():
            text = tokenize_phrase(self._tokenizer, phrase).to(self._device)
            targets[prompt := session.add_prompt(phrase)] = number
            session.prompt_input_ids[prompt] = text["input_ids"]
            session.prompt_attention_masks[prompt] = text["attention_mask"]
        for output in self._model.propagate_in_video_iterator(session):
            hidden = {*(output.suppressed_obj_ids or ()), *session.hotstart_removed_obj_ids}
            image, observed = images[output.frame_idx], {}
            for number, logits in output.obj_id_to_mask.items():
                prompt = session.obj_id_to_prompt_id.get(number)  # gone once it is removed
                if number in hidden or prompt is None:
                    continue
                if observation := _to_observation(logits[0], output.obj_id_to_score[number], image):
                    observed[targets[prompt], int(number)] = observation
            yield output.frame_idx, observed


class _PointPromptNetwork(_Sam3VideoNetwork):
    """SAM 3's tracker model, which tracks objects marked by points or boxes."""

    def __init__(self, folder: Path, device: str) -> None:
        from transformers import Sam3TrackerVideoModel

        super().__init__(Sam3TrackerVideoModel, folder, device)

    def steps(
        self, images: Sequence[Image], first: int, prompts: dict[int, ObjectPrompt]
    ) -> Iterator[FrameResult]:
        """Propagate prompts from the frame at `first` to the end, then backwards to the start."""
        import torch
        from transformers import Sam3TrackerVideoInferenceSession

        session = self._session(Sam3TrackerVideoInferenceSession, images)
        for number, prompt in prompts.items():
            points = np.reshape([*(prompt.box or ()), *np.ravel(prompt.points)], (-1, 2))
            labels = [*(BOX_CORNER_LABELS if prompt.box else ()), *prompt.point_labels]
            scaled = points * self._side / images[first].size
            inputs = {
                "point_coords": torch.tensor(scaled, dtype=torch.float32)[None, None],
                "point_labels": torch.tensor(labels, dtype=torch.int32)[None, None],
            }
            session.add_point_inputs(session.obj_id_to_idx(number), first, inputs)
        session.obj_with_new_inputs = list(prompts)
        for position in (*range(first, len(images)), *range(first - 1, -1, -1)):
            output = self._model(session, frame_idx=position, reverse=position < first)
            scores = output.object_score_logits.float().sigmoid().flatten().tolist()
            rows = zip(output.object_ids, output.pred_masks, scores, strict=True)
            yield (
                position,
                {
                    (number, 0): observation
                    for number, logits, score in rows
                    if score > PRESENCE_THRESHOLD
                    and (observation := _to_observation(logits[0], score, images[position]))
                },
            )


def _to_observation(logits: Any, score: float, image: Image) -> TrackObservation | None:
    mask = _resize_mask(logits.float().cpu().numpy(), image, threshold=0)
    return TrackObservation(mask.bounds, float(score), mask) if mask.area else None
