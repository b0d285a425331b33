"""The base class and number types of configuration sections.

They are in `base` so that each section can be defined beside the code that reads it.
"""

from __future__ import annotations

from typing import Annotated

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field


def _reject_bool(value: object) -> object:
    if isinstance(value, bool):
        raise ValueError("expected a number, not true or false")
    return value


FiniteFloat = Annotated[float, BeforeValidator(_reject_bool), Field(allow_inf_nan=False)]
NonNegativeInt = Annotated[int, BeforeValidator(_reject_bool), Field(ge=0, lt=2**63)]
PositiveInt = Annotated[NonNegativeInt, Field(gt=0)]
PositiveFloat = Annotated[FiniteFloat, Field(gt=0)]


class ConfigSection(BaseModel):
    """Base class of configuration sections: an immutable model that rejects unknown keys."""

    model_config = ConfigDict(
        extra="forbid", frozen=True, coerce_numbers_to_str=True, defer_build=True
    )


class SamplingSection(ConfigSection):
    """Sampling parameters of a model. A server is sent only those that its profile allows."""

    max_tokens: PositiveInt | None = None
    """The maximum number of tokens in one reply."""
    temperature: Annotated[FiniteFloat, Field(ge=0, le=2)] | None = None
    """The sampling temperature, from 0 to 2."""
    top_p: Annotated[PositiveFloat, Field(le=1)] | None = None
    """The probability mass that nucleus sampling keeps."""
    top_k: PositiveInt | None = None
    """The number of most likely tokens that are sampled from."""
    min_p: Annotated[FiniteFloat, Field(ge=0, le=1)] | None = None
    """The minimum probability of a token, relative to the most likely token."""
    presence_penalty: Annotated[FiniteFloat, Field(ge=-2, le=2)] | None = None
    """An additive penalty, from -2 to 2, on tokens that have already appeared."""
    repetition_penalty: PositiveFloat | None = None
    """A multiplicative penalty on tokens that have already appeared; 1 is no penalty."""
    enable_thinking: bool | None = None
    """Whether a model with a thinking mode reasons before it replies."""
