"""Multi-view reconstruction with Depth Anything 3, Pi3 or MapAnything, each a separate package."""

from __future__ import annotations

import importlib
import importlib.util
import math
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray
from PIL import Image as PIL

from openvlharness.backends.pretrained import PretrainedModel
from openvlharness.base.errors import ConfigError, ToolError, UnavailableError
from openvlharness.context import Context
from openvlharness.media.cameras import (
    CalibratedDepth,
    CameraPoses,
    DepthMap,
    DepthUnits,
    LengthUnits,
    rescale_intrinsics,
    resize_depth,
)
from openvlharness.media.geometry import Size, scale_size
from openvlharness.media.image import Image
from openvlharness.media.scene import (
    FloatMap,
    IntrinsicsList,
    Matrix,
    ReconstructedScene,
    SceneView,
    extrinsics_to_pose,
    pinhole_matrix,
    resize_intrinsics,
    to_center_origin,
    to_corner_origin,
)
from openvlharness.models.weights import WeightsManager, best_dtype

R = TypeVar("R")

FloatArray = NDArray[np.floating]

MAX_STRETCH = 1.04  # a view that would be stretched more than this is padded instead
PADDING_COLOR = (255, 255, 255)

DA3_MODEL = "depth-anything/DA3NESTED-GIANT-LARGE"
DA3_PATCH = 14
DA3_MAX_SIDE = 2016  # memory grows with the square of the pixels, so a phone photo would not fit
# The resolutions that it was trained at.
DA3_SIZES = (504, 504), (672, 504), (756, 504), (896, 504), (504, 280), (336, 504)
SKY_THRESHOLD = 0.3
INTRINSICS_IGNORED_CAVEAT = (
    "This model estimates the intrinsics itself, so those that were given are not used."
)

PI3_PATCH, PI3_MAX_PIXELS = 14, 255_000
PI3_MAX_ASPECT_RATIO = 4.0

# The resolutions that it was trained at. Given one of these, the library does not crop.
MAP_ANYTHING_SIZES = (
    *((518, height) for height in (518, 392, 336, 294, 252, 168)),
    *((width, 518) for width in (392, 336, 294, 252)),
)


@dataclass(frozen=True, kw_only=True)
class ReconstructionEngine:
    """The description of one feed-forward reconstruction model: how to import and run it."""

    title: str
    worker: str
    """The name that `ovl serve worker` takes."""
    class_path: str
    """The network's class, as `module:name`."""
    model: str
    """The default checkpoint."""
    infer: Callable[[Any, str, Sequence[Image], IntrinsicsList], ReconstructedScene]
    """Takes the network, its device, the views and their known intrinsics."""

    def require(self) -> None:
        """Raise `ConfigError` with installation steps if the model's package is missing."""
        if importlib.util.find_spec(self.class_path.partition(".")[0]) is None:
            raise ConfigError(
                f"{self.title} is not installed; install it and openvlharness in an environment "
                f"of their own, run `ovl serve worker {self.worker}` there, "
                "and give that server_url"
            )

    def load(self, folder: Path, device: str) -> tuple[Any, str]:
        """Load a checkpoint, and return the network with its device."""
        os.environ.setdefault("DA3_LOG_LEVEL", "ERROR")
        module, _, name = self.class_path.partition(":")
        network_class = getattr(importlib.import_module(module), name)
        return network_class.from_pretrained(str(folder)).to(device).eval(), device


class MultiViewReconstructor:
    """A reconstructor that runs a feed-forward multi-view network."""

    def __init__(
        self,
        weights: WeightsManager,
        engine: ReconstructionEngine,
        model: str | None = None,
        *,
        device: str = "auto",
        local_files_only: bool = False,
    ) -> None:
        self._engine = engine
        self._name = model or engine.model
        self._network = PretrainedModel(
            weights,
            self._name,
            device,
            engine.load,
            uses_transformers=False,
            extra=None,
            local_files_only=local_files_only,
        )

    async def reconstruct(
        self, images: Sequence[Image], context: Context, intrinsics: IntrinsicsList | None = None
    ) -> ReconstructedScene:
        def infer(network: Any, device: str) -> ReconstructedScene:
            try:
                known_intrinsics = intrinsics or [None] * len(images)
                scene = self._engine.infer(network, device, images, known_intrinsics)
            except ValueError as error:
                raise UnavailableError(f"{self._name} gave no usable scene: {error}") from error
            return replace(scene, model=self._name, device=device)

        return await self.run(infer, context)

    async def run(self, function: Callable[[Any, str], R], context: Context) -> R:
        """Call a function on the loaded network and its device, in a thread."""
        self._engine.require()
        try:
            return await self._network.run(lambda loaded: function(*loaded), context)
        except RuntimeError as error:
            if "out of memory" not in str(error).lower():
                raise
        # Outside the handler, whose traceback would keep the tensors alive.
        raise ToolError(f"{self._name} ran out of memory: use fewer views.", "out_of_memory")


def normalize_confidence(confidence: NDArray[np.floating]) -> NDArray[np.floating]:
    """Map confidence scores from [1, infinity) to [0.5, 1)."""
    return 1 - 1 / (1 + confidence)


def first_as_array(tensor: Any) -> NDArray[np.float32]:
    """Convert the first item of a batched tensor to a NumPy array."""
    return np.asarray(tensor[0].float().cpu().numpy())


@dataclass(frozen=True)
class LetterboxCanvas:
    """A network's fixed input size, with the mapping of letterboxed views to and from it."""

    size: Size

    @classmethod
    def closest_aspect(cls, sizes: Sequence[Size], images: Sequence[Image]) -> LetterboxCanvas:
        aspect = median_aspect_ratio(images)
        return cls(min(sizes, key=lambda size: abs(math.log(size[0] / size[1] / aspect))))

    def letterbox(self, image: Image) -> PIL.Image:
        size, corner = self._placement(image)
        canvas = PIL.new("RGB", self.size, PADDING_COLOR)
        canvas.paste(image.pixels().resize(size, PIL.Resampling.LANCZOS), corner)
        return canvas

    def intrinsics(self, image: Image, matrix: Matrix) -> Matrix:
        """Convert an image's intrinsics to the canvas's pixels."""
        size, corner = self._placement(image)
        return pinhole_matrix(1, 1, *corner) @ resize_intrinsics(matrix, image.size, size)

    def to_scene_view(
        self,
        image: Image,
        pose: FloatArray,
        matrix: FloatArray,
        depth: FloatArray,
        confidence: FloatArray,
    ) -> SceneView:
        """Crop a network's output for the whole canvas back to the view of one image."""
        if depth.shape != self.size[::-1]:
            raise ValueError(f"it gave maps of shape {depth.shape} for pictures of {self.size}")
        (width, height), (left, top) = self._placement(image)
        cropped = pinhole_matrix(1, 1, -left, -top) @ np.asarray(matrix, np.float64)
        return SceneView(
            image,
            np.asarray(pose, np.float64),
            resize_intrinsics(cropped, (width, height), image.size),
            depth[top : top + height, left : left + width].astype(np.float32),
            confidence[top : top + height, left : left + width].astype(np.float32),
        )

    def _placement(self, image: Image) -> tuple[Size, Size]:
        """Return an image's size on the canvas, and its top left corner."""
        scales = self.size[0] / image.width, self.size[1] / image.height
        if max(scales) <= MAX_STRETCH * min(scales):
            return self.size, (0, 0)
        width, height = scale_size(image.size, min(scales))
        return (width, height), ((self.size[0] - width) // 2, (self.size[1] - height) // 2)


def median_aspect_ratio(images: Sequence[Image]) -> float:
    return float(np.exp(np.median([math.log(image.width / image.height) for image in images])))


class DepthAnything3:
    """A depth and pose estimator that runs Depth Anything 3 on images up to `DA3_MAX_SIDE`."""

    def __init__(
        self, weights: WeightsManager, model: str = DA3_MODEL, *, device: str = "auto"
    ) -> None:
        self._network = MultiViewReconstructor(weights, DA3_ENGINE, model, device=device)
        self._model = model

    async def estimate(self, image: Image, context: Context) -> DepthMap:
        return await self._network.run(partial(self._depth, image), context)

    async def locate(self, images: Sequence[Image], context: Context) -> CameraPoses:
        return await self._network.run(partial(self._cameras, images), context)

    def _depth(self, image: Image, network: Any, device: str) -> DepthMap:
        prediction = _predict_da3(network, [image])
        depth = resize_depth(prediction.depth[0], image.size)
        units: DepthUnits = "meters" if prediction.is_metric else "relative"
        if prediction.extrinsics is None or prediction.intrinsics is None:
            return DepthMap(image, depth, units, model=self._model, device=device)
        matrix = np.array(prediction.intrinsics[0], np.float64)
        return CalibratedDepth(
            image,
            depth,
            units,
            self._model,
            device,
            intrinsics=rescale_intrinsics(matrix, prediction.depth.shape[:0:-1], image.size),
            extrinsics=np.array(prediction.extrinsics[0], np.float64)[:3],
        )

    def _cameras(self, images: Sequence[Image], network: Any, device: str) -> CameraPoses:
        prediction = _require_poses(_predict_da3(network, images), self._model)
        extrinsics = np.array(prediction.extrinsics, np.float64)[:, :3]
        intrinsics = np.array(prediction.intrinsics, np.float64)
        output_size = prediction.depth.shape[:0:-1]
        for index, image in enumerate(images):
            # Each is scaled to whole patches, then centre-cropped to the smallest.
            scale = _da3_resolution(images) / max(image.size)
            width, height = (
                max(1, round(side * scale / DA3_PATCH)) * DA3_PATCH for side in image.size
            )
            intrinsics[index, :2, 2] += np.subtract((width, height), output_size) / 2
            intrinsics[index] = rescale_intrinsics(intrinsics[index], (width, height), image.size)
        units: LengthUnits = "meters" if prediction.is_metric else "unknown"
        return CameraPoses(
            tuple(images), extrinsics, intrinsics, units, model=self._model, device=device
        )


def _predict_da3(network: Any, images: Sequence[Image]) -> Any:
    pixels = [image.pixels() for image in images]
    return network.inference(pixels, process_res=_da3_resolution(images))


def _da3_resolution(images: Sequence[Image]) -> int:
    return min(DA3_MAX_SIDE, max(DA3_PATCH, *(max(image.size) for image in images)))


def _require_poses(prediction: Any, name: str) -> Any:
    if prediction.extrinsics is None or prediction.intrinsics is None:
        raise UnavailableError(f"{name} gives no camera poses; use {DA3_MODEL} or DA3-BASE")
    return prediction


def _infer_da3(
    network: Any, _: str, images: Sequence[Image], known_intrinsics: IntrinsicsList
) -> ReconstructedScene:
    canvas = LetterboxCanvas.closest_aspect(DA3_SIZES, images)
    prediction = network.inference(
        [canvas.letterbox(image) for image in images],
        process_res=max(canvas.size),
        process_res_method="upper_bound_resize",
    )
    depths = _require_poses(prediction, "this checkpoint").depth
    if prediction.sky is not None:  # the network gives the sky a finite depth
        depths = np.where(prediction.sky > SKY_THRESHOLD, 0, depths)
    scores = prediction.conf
    confidences = np.ones_like(depths) if scores is None else normalize_confidence(scores)
    poses = map(extrinsics_to_pose, prediction.extrinsics)
    matrices = map(to_center_origin, prediction.intrinsics)
    rows = zip(images, poses, matrices, depths, confidences, strict=True)
    views = tuple(canvas.to_scene_view(*row) for row in rows)
    given_intrinsics = any(matrix is not None for matrix in known_intrinsics)
    metric, factor = bool(prediction.is_metric), prediction.scale_factor
    return ReconstructedScene(
        tuple(images),
        views,
        "meters" if metric else "unknown",
        metric_scale=float(factor) if metric and factor else None,
        caveats=(INTRINSICS_IGNORED_CAVEAT,) if given_intrinsics else (),
    )


DA3_ENGINE = ReconstructionEngine(
    title="Depth Anything 3",
    worker="depth-anything-3",
    class_path="depth_anything_3.api:DepthAnything3",
    model=f"{DA3_MODEL}-1.1",
    infer=_infer_da3,
)


def _infer_pi3(
    network: Any, device: str, images: Sequence[Image], known_intrinsics: IntrinsicsList
) -> ReconstructedScene:
    import torch

    aspect = min(PI3_MAX_ASPECT_RATIO, max(1 / PI3_MAX_ASPECT_RATIO, median_aspect_ratio(images)))
    height = math.sqrt(PI3_MAX_PIXELS / aspect)
    canvas = LetterboxCanvas(
        (int(height * aspect // PI3_PATCH) * PI3_PATCH, int(height // PI3_PATCH) * PI3_PATCH)
    )
    pixels = torch.from_numpy(np.stack([np.asarray(canvas.letterbox(image)) for image in images]))
    inputs = {"imgs": pixels.permute(0, 3, 1, 2).float() / 255}
    if any(known := [matrix is not None for matrix in known_intrinsics]):
        given = [
            np.eye(3) if matrix is None else to_corner_origin(canvas.intrinsics(image, matrix))
            for image, matrix in zip(images, known_intrinsics, strict=True)
        ]
        inputs["intrinsics"] = torch.from_numpy(np.array(given, np.float32))
        inputs["mask_add_ray"] = torch.tensor(known)
    autocast = torch.autocast("cuda", best_dtype(device), enabled=device.startswith("cuda"))
    with torch.inference_mode(), autocast:
        output = network(**{name: values[None].to(device) for name, values in inputs.items()})
        output["conf"] = output["conf"].float().sigmoid()
    maps = (first_as_array(output[key]) for key in ("camera_poses", "rays", "local_points", "conf"))
    views = tuple(
        canvas.to_scene_view(
            image, pose, _intrinsics_from_rays(rays), points[..., 2], confidence[..., 0]
        )
        for image, pose, rays, points, confidence in zip(images, *maps, strict=True)
    )
    scale = float(first_as_array(output["metric"]))
    return ReconstructedScene(tuple(images), views, "meters", metric_scale=scale)


def _intrinsics_from_rays(rays: FloatMap) -> Matrix:
    """Fit a pinhole camera to per-pixel ray directions."""
    slopes = rays[..., :2] / rays[..., 2:]
    across, down = np.median(slopes[..., 0], axis=0), np.median(slopes[..., 1], axis=1)
    (fx, cx), (fy, cy) = (np.polyfit(line, np.arange(len(line)), 1) for line in (across, down))
    return pinhole_matrix(fx, fy, cx, cy)


PI3_ENGINE = ReconstructionEngine(
    title="Pi3",
    worker="pi3",
    class_path="pi3.models.pi3x:Pi3X",
    model="yyfz233/Pi3X",
    infer=_infer_pi3,
)


def _infer_map_anything(
    network: Any, device: str, images: Sequence[Image], known_intrinsics: IntrinsicsList
) -> ReconstructedScene:
    canvas = LetterboxCanvas.closest_aspect(MAP_ANYTHING_SIZES, images)
    inputs: list[dict[str, object]] = [{"img": canvas.letterbox(image)} for image in images]
    for view, image, matrix in zip(inputs, images, known_intrinsics, strict=True):
        if matrix is not None:
            view["intrinsics"] = canvas.intrinsics(image, matrix).astype(np.float32)
    prepare = importlib.import_module("mapanything.utils.image").preprocess_inputs
    outputs = network.infer(
        prepare(inputs, resize_mode="fixed_size", size=canvas.size),
        memory_efficient_inference=True,
        use_amp=device.startswith("cuda"),
        apply_mask=True,
        mask_edges=False,
    )
    views = tuple(
        canvas.to_scene_view(
            image,
            first_as_array(output["camera_poses"]),
            first_as_array(output["intrinsics"]),
            (first_as_array(output["depth_z"]) * first_as_array(output["mask"]))[..., 0],
            normalize_confidence(first_as_array(output["conf"])),
        )
        for image, output in zip(images, outputs, strict=True)
    )
    scale = first_as_array(outputs[0]["metric_scaling_factor"]).item()
    return ReconstructedScene(tuple(images), views, "meters", metric_scale=scale)


MAP_ANYTHING_ENGINE = ReconstructionEngine(
    title="MapAnything",
    worker="mapanything",
    class_path="mapanything.models:MapAnything",
    model="facebook/map-anything",
    infer=_infer_map_anything,
)
