"""What the parts of the schema are made of."""

from __future__ import annotations

from typing import Annotated

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field

from openvlharness.config.urls import server_url, server_urls, worker_url


def _not_a_truth_value(value: object) -> object:
    if isinstance(value, bool):
        raise ValueError("expected a number, not true or false")
    return value


Number = Annotated[float, BeforeValidator(_not_a_truth_value), Field(allow_inf_nan=False)]
Whole = Annotated[int, BeforeValidator(_not_a_truth_value), Field(ge=0, lt=2**63)]
Count = Annotated[Whole, Field(gt=0)]
Positive = Annotated[Number, Field(gt=0)]
ServerUrl = Annotated[str, AfterValidator(server_url)]
ServerUrls = Annotated[str, BeforeValidator(server_urls)]
WorkerUrl = Annotated[str, AfterValidator(worker_url)]
Device = Annotated[str, Field(pattern=r"^(auto|cpu|mps|cuda(:\d+)?)$")]


class Section(BaseModel):
    model_config = ConfigDict(
        extra="forbid", frozen=True, coerce_numbers_to_str=True, defer_build=True
    )


class SamplingSection(Section):
    max_tokens: Count | None = None
    temperature: Annotated[Number, Field(ge=0, le=2)] | None = None
    top_p: Annotated[Positive, Field(le=1)] | None = None
    top_k: Count | None = None
    min_p: Annotated[Number, Field(ge=0, le=1)] | None = None
    presence_penalty: Annotated[Number, Field(ge=-2, le=2)] | None = None
    repetition_penalty: Positive | None = None
    enable_thinking: bool | None = None
