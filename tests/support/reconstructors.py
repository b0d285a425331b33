"""Stand-ins for the packages of Depth Anything 3, Pi3 and MapAnything, in their own conventions.

Each reads a depth from the pixels that it is sent (1 + red / 100), so that a map which is shifted
or cropped shows. What is pure blue is sky. Its lens has a focal length of the picture's long side,
and view n stands at `camera_of(n)`.
"""

import sys
from importlib.machinery import ModuleSpec
from types import ModuleType, SimpleNamespace

import numpy as np
from PIL import Image as PIL

from openvlharness.media.scene import pinhole_matrix
from tests.support.synthetic_room import camera_pose

SCALE = 2.5


def camera_of(number):
    return camera_pose((number, 0.5, 0), yaw=20 * number + 5)


def _depth_and_sky(picture):
    pixels = np.asarray(picture, np.float32)
    assert pixels.shape[0] % 14 == pixels.shape[1] % 14 == 0
    return 1 + pixels[..., 0] / 100, (pixels[..., 2] > 200) & (pixels[..., 0] < 50)


def _intrinsics(width, height, shift):
    return pinhole_matrix(
        max(width, height), max(width, height), width / 2 - shift, height / 2 - shift
    )


class _Model:
    @classmethod
    def from_pretrained(cls, folder):
        assert isinstance(folder, str)
        return cls()

    def to(self, device):
        assert device == "cpu"
        return self

    def eval(self):
        return self


class DepthAnything3(_Model):
    def inference(self, image, process_res=504, process_res_method="upper_bound_resize"):
        assert process_res_method == "upper_bound_resize"
        sizes = [np.multiply(view.size, process_res / max(view.size)) for view in image]
        [size] = {tuple(round(side / 14) * 14 for side in size) for size in sizes}
        depth, sky = map(
            np.array, zip(*(_depth_and_sky(view.resize(size)) for view in image), strict=True)
        )
        poses = [np.linalg.inv(camera_of(n))[:3] for n in range(len(image))]
        return SimpleNamespace(
            depth=depth,
            sky=sky,
            conf=np.full_like(depth, 3),
            extrinsics=np.array(poses, np.float32),
            intrinsics=np.array([_intrinsics(*size, 0)] * len(image), np.float32),
            is_metric=1,
            scale_factor=SCALE,
        )


class Pi3X(_Model):
    def __call__(self, imgs, intrinsics=None, mask_add_ray=None):
        import torch

        batch, count, channels, height, width = imgs.shape
        assert (batch, channels, imgs.dtype) == (1, 3, torch.float32)
        assert height * width <= 255_000
        assert 0 <= imgs.min() <= imgs.max() <= 1
        lenses = np.array([_intrinsics(width, height, 0)] * count)
        if intrinsics is not None:
            assert (intrinsics.shape, mask_add_ray.shape) == ((1, count, 3, 3), (1, count))
            lenses[mask_add_ray[0].numpy()] = intrinsics[mask_add_ray].numpy()
        rows, columns = np.indices((height, width)) + 0.5
        pixels = np.stack([columns, rows, np.ones_like(rows)], axis=2)
        slopes = np.array([pixels @ np.linalg.inv(lens).T for lens in lenses])
        depth, sky = map(
            np.array,
            zip(*map(_depth_and_sky, imgs[0].permute(0, 2, 3, 1).numpy() * 255), strict=True),
        )
        output = {
            "local_points": slopes * depth[..., None],
            "rays": slopes / np.linalg.norm(slopes, axis=3, keepdims=True),
            "conf": np.where(sky, -20, np.log(3))[..., None],
            "camera_poses": np.array([camera_of(n) for n in range(count)]),
            "metric": np.array(SCALE),
        }
        return {key: torch.tensor(value[None]).float() for key, value in output.items()}


def preprocess_inputs(input_views, resize_mode="fixed_mapping", size=None):
    assert resize_mode == "fixed_size"
    assert all(type(side) is int for side in size)
    for view in input_views:
        assert set(view) <= {"img", "intrinsics"}
        assert isinstance(view["img"], PIL.Image)
        assert view["img"].size == size, "the library would crop it"
    return [{**view, "data_norm_type": ["dinov2"]} for view in input_views]


class MapAnything(_Model):
    def infer(
        self,
        views,
        memory_efficient_inference=False,
        use_amp=True,
        apply_mask=True,
        mask_edges=True,
    ):
        import torch

        assert (memory_efficient_inference, apply_mask, mask_edges) == (True, True, False)
        outputs = []
        for number, view in enumerate(views):
            assert view["data_norm_type"]
            depth, sky = _depth_and_sky(view["img"])
            output = {
                "depth_z": (depth * ~sky)[..., None],
                "mask": ~sky[..., None],
                "conf": np.full_like(depth, 3),
                "intrinsics": view.get("intrinsics", _intrinsics(*view["img"].size, 0.5)),
                "camera_poses": camera_of(number),
                "metric_scaling_factor": np.array([SCALE]),
            }
            outputs.append({key: torch.tensor(value[None]) for key, value in output.items()})
        return outputs


MODULES = {
    "depth_anything_3": {},
    "depth_anything_3.api": {"DepthAnything3": DepthAnything3},
    "pi3": {},
    "pi3.models.pi3x": {"Pi3X": Pi3X},
    "mapanything": {},
    "mapanything.models": {"MapAnything": MapAnything},
    "mapanything.utils.image": {"preprocess_inputs": preprocess_inputs},
}


def install_mock_packages(monkeypatch, folder):
    """Install the mock packages, and return `folder` as a checkpoint for any of them."""
    for name, members in MODULES.items():
        module = ModuleType(name)
        vars(module).update(members, __spec__=ModuleSpec(name, None))
        monkeypatch.setitem(sys.modules, name, module)
    for file in ("config.json", "model.safetensors"):
        (folder / file).touch()
    return str(folder)
