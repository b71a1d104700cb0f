"""How vectors are trained. Every command imports this, so it is light."""

from typing import Annotated, Any, Literal, Self

from pydantic import Field, PositiveFloat, PositiveInt, model_validator

from pipeline.options import Options

Method = Literal["skipgram", "cbow", "fasttext", "glove"]

_WORD2VEC = {"window": 5, "epochs": 5, "negatives": 5, "subsample": 1e-3}
USUAL: dict[Method, dict[str, Any]] = {
    "skipgram": {**_WORD2VEC, "learning_rate": 0.025},
    "cbow": {**_WORD2VEC, "learning_rate": 0.05},
    "fasttext": {**_WORD2VEC, "learning_rate": 0.05, "ngrams": (3, 6), "buckets": 2_000_000},
    "glove": {"window": 15, "epochs": 20, "learning_rate": 0.1, "x_max": 100.0, "centre": True},
}
"""The options that each method takes, with their defaults."""

_Length = Annotated[int, Field(ge=1, le=16)]


class VectorOptions(Options):
    method: Method = "skipgram"
    width: int = Field(100, ge=2, le=1024)
    window: int | None = Field(None, ge=1, le=100)
    """Words on each side."""
    epochs: PositiveInt | None = None
    learning_rate: PositiveFloat | None = None
    negatives: int | None = Field(None, ge=1, le=100)
    subsample: float | None = Field(None, ge=0, lt=1)
    """Words that make up more than about this share of the text are thinned out. 0 keeps them all."""
    ngrams: tuple[_Length, _Length] | None = None
    """The shortest and the longest, in characters."""
    buckets: int | None = Field(None, ge=1, le=1 << 30)
    x_max: PositiveFloat | None = None
    centre: bool | None = None
    """False gives the paper's plain sum of word and context vectors."""

    @model_validator(mode="after")
    def _options_suit_method(self) -> Self:
        for method, options in USUAL.items():
            for option in options:
                if getattr(self, option) is not None and option not in USUAL[self.method]:
                    raise ValueError(f"`{option}` is an option of `method: {method}`, not of {self.method}")
        if self.ngrams and self.ngrams[0] > self.ngrams[1]:
            raise ValueError(f"`ngrams` is [shortest, longest], so write [{self.ngrams[1]}, {self.ngrams[0]}]")
        return self

    def setting(self, option: str) -> Any:
        """The option, or else the method's default."""
        chosen = getattr(self, option)
        return USUAL[self.method][option] if chosen is None else chosen
