"""The model families and their sizes. This module does not import torch, so a spec is validated quickly."""

import importlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Literal

from stages.models.config import ModelConfig

if TYPE_CHECKING:
    from stages.models.base import LanguageModel

Size = Literal["tiny", "mini", "small", "medium", "base", "large"]
Task = Literal["classification", "regression", "tagging", "qa", "translation"]
DEFAULT_HEAD_DIM = 64

# The number of layers and the hidden size (Turc et al. 2019).
SIZES = {
    "tiny": (2, 128),
    "mini": (4, 256),
    "small": (4, 512),
    "medium": (8, 512),
    "base": (12, 768),
    "large": (24, 1024),
}


@dataclass(frozen=True)
class Family:
    """What the stages need to know of a model family without importing it."""

    class_path: str
    """The pretraining model, as `module:Class`."""
    config_signature: dict[str, str]
    """The entries of `config.json` that identify the family."""
    objective: str
    template: Literal["bert", "xlnet", "causal", "source"]
    sizes: dict[str, tuple[int, int]]
    memory_ratio: float = 0
    """The default memory length divided by the sequence length; 0 for a family without memory."""
    norm_epsilon: float = 1e-12
    has_segments: bool = False
    """Whether it takes segment ids."""
    has_nsp: bool = False
    """Whether it has a next-sentence prediction head."""
    max_positions: int = 512
    compute_intermediate_size: Callable[[int], int] = lambda hidden_size: 4 * hidden_size
    intermediate_sizes: dict[str, int] = field(default_factory=dict)
    """Exceptions to `compute_intermediate_size`, by size name."""
    is_recurrent: bool = False
    """An LSTM has no attention heads and no maximum length. Any `memory` above 0 carries its state between steps."""

    @property
    def is_single_stack(self) -> bool:
        """Whether it is one stack of Transformer blocks, and so neither an LSTM nor an encoder-decoder."""
        return not self.is_recurrent and self.objective != "parallel"

    @property
    def language_model_class(self) -> type[LanguageModel]:
        module_name, _, class_name = self.class_path.partition(":")
        return getattr(importlib.import_module(module_name), class_name)


FAMILIES = {
    "bert": Family(
        "stages.models.bert:BertLanguageModel",
        {"model_type": "bert"},
        "mlm",
        "bert",
        SIZES,
        has_segments=True,
        has_nsp=True,
    ),
    "modernbert": Family(
        "stages.models.modernbert:ModernBertLanguageModel",
        {"model_type": "modernbert"},
        "mlm",
        "bert",
        SIZES | {"base": (22, 768), "large": (28, 1024)},
        norm_epsilon=1e-5,
        max_positions=8192,
        compute_intermediate_size=lambda hidden_size: 2624 if hidden_size == 1024 else 3 * hidden_size // 2,
    ),
    "xlnet": Family(
        "stages.models.xlnet:XlnetLanguageModel",
        {"model_type": "xlnet", "attn_type": "bi"},
        "plm",
        "xlnet",
        SIZES,
        memory_ratio=0.75,
        has_segments=True,
    ),
    "transformer-xl": Family(
        "stages.models.transformer_xl:TransformerXlLanguageModel",
        {"model_type": "xlnet", "attn_type": "uni"},
        "causal",
        "causal",
        SIZES | {"base": (12, 512)},
        memory_ratio=1,
        norm_epsilon=1e-5,
    ),
    "gpt": Family(
        "stages.models.gpt:GptLanguageModel", {"model_type": "gpt2"}, "causal", "causal", SIZES, norm_epsilon=1e-5
    ),
    "elmo": Family(
        "stages.models.elmo:ElmoLanguageModel",
        {"model_type": "elmo"},
        "causal",
        "causal",
        {size: (2, min(hidden_size, 512)) for size, (_, hidden_size) in SIZES.items()},
        memory_ratio=1,
        norm_epsilon=1e-5,
        compute_intermediate_size=lambda hidden_size: 2 * hidden_size,
        intermediate_sizes={"medium": 1536, "base": 2048, "large": 4096},
        is_recurrent=True,
    ),
    "awd-lstm": Family(
        "stages.models.awd_lstm:AwdLstmLanguageModel",
        {"model_type": "awd-lstm"},
        "causal",
        "causal",
        {
            "tiny": (2, 128),
            "mini": (2, 256),
            "small": (3, 256),
            "medium": (3, 320),
            "base": (3, 400),
            "large": (4, 400),
        },
        memory_ratio=1,
        compute_intermediate_size=lambda hidden_size: 2 * hidden_size,
        intermediate_sizes={"base": 1150, "large": 1840},
        is_recurrent=True,
    ),
    "transformer": Family(
        "stages.models.transformer:TranslationModel",
        {"model_type": "marian"},
        "parallel",
        "source",
        {
            "tiny": (2, 128),
            "mini": (3, 256),
            "small": (6, 256),
            "medium": (4, 512),
            "base": (6, 512),
            "large": (6, 1024),
        },
        norm_epsilon=1e-5,
    ),
}

BILSTM = Family(
    "stages.models.bilstm:BiLstmPlaceholderModel", {"model_type": "bilstm"}, "", "causal", {}, is_recurrent=True
)
"""The task model on word vectors or ELMo. It cannot be pretrained, so it is not in `FAMILIES`."""


def get_family(hf_config: Mapping[str, Any]) -> Family | None:
    """Return the family that wrote this `config.json`, if any."""
    return next((family for family in FAMILIES.values() if family.config_signature.items() <= hf_config.items()), None)


def get_family_name(family: Family) -> str:
    """Return the value of the `family` option that selects `family`."""
    return next((name for name, candidate in FAMILIES.items() if candidate is family), "bilstm")


def describe_architecture(family: Family, config: ModelConfig) -> dict[str, Any]:
    """Return the architecture by the names of `pretrain`'s options, leaving out those that `family` lacks."""
    values = {"family": get_family_name(family), "layers": config.num_layers, "width": config.hidden_size}
    if family is not BILSTM:
        values["inner"] = config.intermediate_size
    if not family.is_recurrent:
        values["heads"] = config.num_heads
    if family.memory_ratio:
        values["memory"] = config.memory_length
    return values


def get_task(hf_config: Mapping[str, Any]) -> Task | None:
    """Return the task of the model's head, or None for a language model."""
    architecture = (hf_config.get("architectures") or [""])[0]
    if architecture.endswith("ForSequenceClassification"):
        return "regression" if len(hf_config["id2label"]) == 1 else "classification"
    if architecture.endswith("MTModel"):
        return "translation"
    if architecture.endswith("ForTokenClassification"):
        return "tagging"
    return "qa" if "ForQuestionAnswering" in architecture else None
