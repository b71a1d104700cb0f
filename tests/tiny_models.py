"""Language models with random weights, for the vocabulary of `toy_corpus`."""

from stages.models.config import ModelConfig
from stages.models.registry import FAMILIES
from tests.reference import randomised

STATIC_FAMILIES = ["bert", "modernbert", "xlnet", "transformer-xl", "gpt"]


def build_language_model(family, **overrides):
    sizes = {"num_layers": 3, "hidden_size": 24, "num_heads": 3, "intermediate_size": 40, "max_positions": 64}
    return randomised(FAMILIES[family].language_model_class(ModelConfig(**{"vocab_size": 70} | sizes | overrides)))
