"""The options of `clozeline predict --with`."""

from collections.abc import Mapping
from typing import Any, Self

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveInt, ValidationError

from pipeline.errors import UserError
from pipeline.options import Options
from stages.models.config import AttentionOption, BackendRequest, InferenceConfig, Precision


class Request(Options):
    precision: Precision = "auto"
    compile: bool = False
    attention: AttentionOption | None = None

    @classmethod
    def parse(cls, options: Mapping[str, Any]) -> Self:
        try:
            return cls.model_validate(options)
        except ValidationError as error:
            fault = error.errors()[0]
            known = ", ".join(cls.model_fields)
            raise UserError(f"--with {fault['loc'][0]}: {fault['msg'].lower()}; this model takes {known}") from None

    def build_inference_config(self) -> InferenceConfig:
        """Return the options for running the model, on a GPU if this process has one."""
        import torch

        return InferenceConfig(torch.cuda.is_available(), BackendRequest(self.precision, self.compile, self.attention))


class FillRequest(Request):
    top: PositiveInt = 5


class GenerateRequest(Request):
    max_tokens: PositiveInt = 40
    temperature: NonNegativeFloat = 0.0
    top_p: float = Field(1.0, gt=0, le=1)
    seed: int = Field(0, ge=0, lt=2**64)


class TaskRequest(Request):
    """What another's model does not say of itself."""

    pair: bool | None = None
    abstains: bool | None = None


class SearchRequest(Request):
    beam: PositiveInt | None = None
    length_penalty: NonNegativeFloat | None = None


class LayerRequest(Request):
    layer: NonNegativeInt | None = None
    """By default, the mean of all."""
