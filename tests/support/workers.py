"""Strict mocks of the published workers, whose replies have none of our extra fields."""

import base64
import email
import io
import json

import numpy as np
from PIL import Image as PIL

from tests.support.http import Http

NESTED = "depth-anything/DA3NESTED-GIANT-LARGE"


def form_of(request, route, required, optional=()):
    """Parse a multipart form with the standard library, into images and text."""
    assert (request.method, request.path) == ("POST", route)
    head = f"Content-Type: {request.headers['Content-Type']}\r\n\r\n".encode()
    message, fields = email.message_from_bytes(head + request.body), {}
    assert message.get_content_type() == "multipart/form-data"
    assert not message.defects
    for part in message.get_payload():
        data = part.get_payload(decode=True)
        value = PIL.open(io.BytesIO(data)) if part.get_filename() else data.decode()
        fields.setdefault(part.get_param("name", header="content-disposition"), []).append(value)
    assert set(required) <= set(fields) <= {*required, *optional}
    return fields


def round_to_patches(size):
    return tuple(round(side / 14) * 14 for side in size)


def depth_worker(depth, model=NESTED):
    """Serves `depth`, in metres, at the size that Depth Anything 3 would give it."""

    def respond(request):
        form = form_of(request, "/v1/depth", ["image"], ["colormap"])
        size = round_to_patches(form["image"][0].size)
        seen = np.asarray(PIL.fromarray(depth.astype("f4")).resize(size, PIL.Resampling.NEAREST))
        reply = {
            "depth_meters_b64": base64.b64encode(seen.tobytes()).decode(),
            "depth_shape": seen.shape,
            "size": seen.shape,
            "colormap": form.get("colormap", ["inferno"])[0],
            "model_id": model,
            "device": "cuda",
        }
        return Http(body=reply)

    return respond


def extrinsics_matrix(centre, yaw=0.0, pitch=0.0):
    """World-to-camera [R|t] of a camera at `centre`, turned right by `yaw` and down by `pitch`."""
    (cy, cp), (sy, sp) = np.cos(np.radians([yaw, pitch])), np.sin(np.radians([yaw, pitch]))
    right, forward = np.array([cy, 0, -sy]), np.array([sy * cp, sp, cy * cp])
    rotation = np.array([right, np.cross(forward, right), forward])
    return np.column_stack([rotation, -rotation @ centre])


def pose_worker(poses, model=NESTED):
    """Return a request handler that mocks the pose worker, and replies with `poses`."""

    def respond(request):
        sizes = [
            round_to_patches(view.size)
            for view in form_of(request, "/v1/pose", ["images"])["images"]
        ]
        assert len(sizes) == len(poses)
        reply = {
            "intrinsics": [[[w, 0, w / 2], [0, h, h / 2], [0, 0, 1]] for w, h in sizes],
            "extrinsics": [None if matrix is None else matrix.tolist() for matrix in poses],
            "num_images": len(sizes),
            "image_sizes": [size[::-1] for size in sizes],
            "model_id": model,
            "device": "cuda",
        }
        return Http(body=reply)

    return respond


def ocr_worker(text, finish="stop", model="PaddlePaddle/PaddleOCR-VL-1.5"):
    """Return a request handler that mocks the OCR worker, and replies with `text`."""

    def respond(request):
        assert (request.method, request.path) == ("POST", "/v1/chat/completions")
        body = json.loads(request.body)
        if body.pop("model") != model:
            return Http(404, {"error": {"message": "The model does not exist.", "code": 404}})
        [message] = body.pop("messages")
        assert body == {"temperature": 0, "max_tokens": 2048, "repetition_penalty": 1.05}
        picture, task = message["content"]
        assert (message["role"], task) == ("user", {"type": "text", "text": "OCR:"})
        head, data = picture["image_url"]["url"].split(",")
        assert head == "data:image/png;base64"
        assert PIL.open(io.BytesIO(base64.b64decode(data))).format == "PNG"
        reply = {"message": {"role": "assistant", "content": text}, "finish_reason": finish}
        return Http(body={"model": model, "choices": [reply]})

    return respond
