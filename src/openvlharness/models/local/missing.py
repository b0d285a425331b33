"""The default model's placeholder in an install that has the documents extra but no PyTorch."""

from __future__ import annotations

from openvlharness.base.errors import MissingExtraError
from openvlharness.context import Context
from openvlharness.models.types import ModelProfile, ModelReply, ModelRequest

IN_PROCESS_FEATURE = "With no --base-url the model runs in this process, which"


class MissingModel:
    """A chat model that fails when it is asked, so that what code settles still gets an answer."""

    name = "none"

    async def profile(self, context: Context) -> ModelProfile:
        return ModelProfile(
            calls_tools=False,
            writes_json=False,
            routing="embeddings",
            evidence_with_image=False,
            brief=True,
        )

    async def complete(self, request: ModelRequest, context: Context) -> ModelReply:
        raise MissingExtraError(IN_PROCESS_FEATURE, "local")

    async def count_tokens(self, text: str, context: Context) -> int | None:
        return None
