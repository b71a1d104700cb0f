"""A model as a Hugging Face directory: config, weights and tokenizer, as `transformers` names them."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import pyarrow as pa
import safetensors.torch
from torch import Tensor

from pipeline.errors import UserError
from pipeline.folder import Folder
from stages.model_io.hf_weights import load_hf_tensors, map_hf_weights, to_hf_tensors
from stages.model_io.side_files import copy_side_files
from stages.models.base import LanguageModel, Model
from stages.models.config import ModelConfig
from stages.models.packing import PackedSequences
from stages.models.registry import Family, Task, get_family, get_task
from stages.tokenization.vocabulary import CONFIG as TOKENIZER_CONFIG
from stages.tokenization.vocabulary import Vocabulary

CONFIG_FILE = "config.json"
WEIGHTS_FILE = "model.safetensors"
SOURCE_DROPOUT_KEY = "has_source_dropout"
RANDOM_HEAD_KEY = "has_random_head"
RANDOM_NSP_HEAD_KEY = "has_random_nsp_head"
UNINHERITED_KEYS = {
    # These describe the source's files.
    *("_name_or_path", "transformers_version", "dtype", "torch_dtype", "quantization_config"),
    *("auto_map", "tokenizer_class", "clozeline"),
    # These describe its head.
    *("id2label", "label2id", "num_labels", "_num_labels", "problem_type", "finetuning_task", "tie_word_embeddings"),
    # ModernBERT is written with the published checkpoints' keys for these.
    *("rope_parameters", "layer_types"),
}
UNSUPPORTED_XLNET_KEYS = {"clamp_len", "summary_type", "summary_use_proj", "summary_activation"}
"""Clozeline's XLNet implements only their defaults."""


def build_hf_config(family: Family, model: Model) -> dict[str, Any]:
    """Return the entries of `config.json` that describe the architecture."""
    backbone = model.backbone
    return {
        "architectures": [model.architecture],
        **family.config_signature,
        **backbone.format_hf_config(backbone.config),
    }


def get_dropout_keys(family: Family) -> tuple[str, ...]:
    """Return the keys of `config.json` that `ModelConfig.dropout` sets."""
    return family.language_model_class.backbone_class.config_keys["dropout"]


def select_inherited_config(family: Family, hf_config: Mapping[str, Any], keeps_dropout: bool) -> dict[str, Any]:
    """Return the entries of a source's `config.json` that a model derived from it keeps."""
    excluded_keys = set(UNINHERITED_KEYS)
    if hf_config.get("model_type") == "xlnet":
        excluded_keys |= UNSUPPORTED_XLNET_KEYS
    if not keeps_dropout:
        excluded_keys |= set(get_dropout_keys(family))
    return {key: value for key, value in hf_config.items() if key not in excluded_keys}


def save_model(
    family: Family,
    model: Model,
    vocabulary: Vocabulary,
    length: int,
    extra_config: Mapping[str, Any],
    directory: Folder,
    weights: Mapping[str, Tensor],
    inherited_config: Mapping[str, Any] | None = None,
) -> None:
    """Write `model` with `weights`. `length` is the sequence length that it was trained on.

    `inherited_config` gives the entries that the model does not define, and a dropout probability for each of its keys.
    """
    eos_id = vocabulary.roles.get("eos")
    token_ids = {"pad_token_id": vocabulary.roles.get("pad"), "bos_token_id": eos_id, "eos_token_id": eos_id}
    if family.template == "source":
        token_ids |= {"decoder_start_token_id": eos_id, "forced_eos_token_id": None}
    hf_config = build_hf_config(family, model) | token_ids
    for key, value in (inherited_config or {}).items():
        if hf_config.get(key) is None or key in get_dropout_keys(family):
            hf_config[key] = value
    directory.write_json(CONFIG_FILE, {**hf_config, **extra_config})
    directory.write(WEIGHTS_FILE, safetensors.torch.save(to_hf_tensors(model, weights), metadata={"format": "pt"}))
    custom_config = extra_config.get("clozeline", {})
    is_bare = custom_config.get("layout") == "bare"
    truncates_left = custom_config.get("keep") == "end"
    vocabulary.save(directory, "bare" if is_bare else family.template, length, family.has_segments, truncates_left)


@dataclass(frozen=True)
class ModelArtifact:
    """A stored model, read on demand."""

    directory: Folder

    @cached_property
    def hf_config(self) -> dict[str, Any]:
        if not self.directory.has(CONFIG_FILE):
            raise UserError("a network is needed here, and that stage holds word vectors; name a model")
        return self.directory.read_json(CONFIG_FILE)

    @cached_property
    def vocabulary(self) -> Vocabulary:
        return Vocabulary.load(self.directory)

    @cached_property
    def length(self) -> int:
        """The sequence length that it was trained on."""
        return self.directory.read_json(TOKENIZER_CONFIG)["model_max_length"]

    @property
    def custom_config(self) -> dict[str, Any]:
        """The settings that `transformers` has no key for."""
        return self.hf_config.get("clozeline", {})

    @property
    def optimizer(self) -> str:
        """The optimizer that pretrained it. A model from Muon trains much worse under AdamW."""
        return self.custom_config.get("optimizer", "adamw")

    @property
    def has_source_dropout(self) -> bool:
        """Whether its dropout is that of the foreign checkpoint that it derives from."""
        return self.custom_config.get(SOURCE_DROPOUT_KEY, False)

    @property
    def has_random_nsp_head(self) -> bool:
        """Whether its next-sentence head is untrained, or was replaced by a task's head."""
        return self.custom_config.get(RANDOM_NSP_HEAD_KEY, self.task is not None)

    @property
    def is_backward(self) -> bool:
        """Whether it reads right to left."""
        return self.custom_config.get("backward", False)

    @property
    def family(self) -> Family:
        family = get_family(self.hf_config)
        assert family, f"{self.directory} is of no known family"
        return family

    @property
    def config(self) -> ModelConfig:
        return self.family.language_model_class.backbone_class.parse_hf_config(self.hf_config)

    @property
    def task(self) -> Task | None:
        """The task of its head; None for a language model."""
        return get_task(self.hf_config)

    def load_weights(self, model: Model, optional: tuple[str, ...] = (), skipped: tuple[str, ...] = ()) -> None:
        """Load the weights into `model`, apart from those whose names start with one of `skipped`.

        Only those that start with one of `optional` may be missing. A head for another task or number of labels
        counts as missing.
        """
        tensors = safetensors.torch.load(self.directory.read(WEIGHTS_FILE))
        is_same_task = self.hf_config["architectures"] == [model.architecture]
        for spec, (name, *_) in map_hf_weights(model).items():
            is_task_head = self.task and not name.startswith("backbone.") and spec.name in tensors
            is_other_head = is_task_head and not (
                is_same_task and len(tensors[spec.name]) == len(model.get_parameter(name))
            )
            if is_other_head or name.startswith(skipped):
                tensors.pop(spec.name, None)
        if missing := [name for name in load_hf_tensors(model, tensors) if not name.startswith((*optional, *skipped))]:
            raise ValueError(f"{self.directory}/{WEIGHTS_FILE} lacks {', '.join(missing)}")

    def add_input_features(self, sequences: PackedSequences, rows: pa.Table) -> PackedSequences:
        """Add whatever the model takes besides token ids. `sequences` was packed from `rows`."""
        return sequences

    def copy_auxiliary_files(self, directory: Folder) -> None:
        """Copy what a model that is trained from this one, and saved in `directory`, keeps besides its weights."""
        copy_side_files(self.directory, directory)

    def load_language_model(self, config: ModelConfig | None = None, allow_random_head: bool = False) -> LanguageModel:
        """Build the model with its pretraining head. `config` replaces the stored one."""
        if self.custom_config.get(RANDOM_HEAD_KEY) and not allow_random_head:
            raise UserError(
                "the checkpoint had no language-model head, so its predictions and scores would be random; "
                "train a head with `finetune`, or with `pretrain` and `init`"
            )
        if self.task not in (None, "translation"):
            raise UserError(
                f"this is a {self.task} model, with no language-model head; use the model that it was tuned from, "
                "or train a new head with `pretrain` and `init`"
            )
        model = self.family.language_model_class(config or self.config)
        self.load_weights(model)
        return model

    def load_with_new_head(self, config: ModelConfig) -> LanguageModel:
        """Build a task model's backbone under a randomly initialized language-model head."""
        model = self.family.language_model_class(config)
        model.initialize()
        head_names = tuple(name for name, _ in model.named_parameters() if not name.startswith("backbone."))
        self.load_weights(model, optional=("backbone.pooler.",), skipped=head_names)
        return model
