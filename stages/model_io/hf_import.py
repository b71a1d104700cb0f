"""Imports a public checkpoint: `transformers` reads it, and it is rewritten as a model artifact."""

import pickle
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from safetensors import SafetensorError

from pipeline.errors import UserError
from pipeline.folder import Folder
from stages.model_io.artifact import (
    RANDOM_HEAD_KEY,
    RANDOM_NSP_HEAD_KEY,
    SOURCE_DROPOUT_KEY,
    ModelArtifact,
    get_dropout_keys,
    save_model,
    select_inherited_config,
)
from stages.model_io.hf_weights import find_missing_parameters, load_hf_tensors
from stages.models.base import LanguageModel
from stages.models.devices import CPU
from stages.models.heads import QuestionAnsweringModel, SequenceClassificationModel, TaskModel, TokenClassificationModel
from stages.models.packing import pack_sequences
from stages.models.registry import FAMILIES, Family, get_family, get_task
from stages.tokenization.vocabulary import Vocabulary

# The checkpoint's own code never runs, and only tensors are taken from a pickle.
SAFE_LOADING_OPTIONS: dict[str, Any] = {"trust_remote_code": False, "local_files_only": True}
PROBE_TOKEN_COUNT = 16
DEFAULT_MAX_LENGTH = 1024
"""The truncation length for a checkpoint that sets no lower limit."""
TASK_MODELS = {
    "classification": SequenceClassificationModel,
    "regression": SequenceClassificationModel,
    "tagging": TokenClassificationModel,
    "qa": QuestionAnsweringModel,
}
PROBLEM_TYPES = {"classification": "single_label_classification", "regression": "regression"}
OPTIONAL_PREFIXES = ("backbone.pooler.", "backbone.transform")
"""The parts of a backbone that a checkpoint may lack, because only some heads use them."""
NSP_PARTS = {"pooler", "next_sentence"}
IMPORTABLE_FAMILIES = {name: family for name, family in FAMILIES.items() if family.is_single_stack}
"""The other families load only from checkpoints that Clozeline wrote."""


class _UnsupportedVariantError(UserError):
    """Clozeline's model does not reproduce the checkpoint's."""


def convert_checkpoint(checkpoint: Path, output_directory: Folder) -> tuple[int, list[str]]:
    """Write the artifact. Return the number of parameters, and notes on what was dropped or missing."""
    with _translate_loading_errors():
        artifact = ModelArtifact(Folder.at(checkpoint))
        if artifact.custom_config and get_family(artifact.hf_config) and not artifact.family.is_single_stack:
            return _copy_exported_model(artifact, output_directory), []
        hf_config = transformers.AutoConfig.from_pretrained(checkpoint, **SAFE_LOADING_OPTIONS)
        settings = hf_config.to_dict()
        if not (family := get_family(settings)) or not family.is_single_stack:
            raise UserError(f"it is a {hf_config.model_type} model; the families are {', '.join(IMPORTABLE_FAMILIES)}")
        if (clamp_length := settings.get("clamp_len") or 0) > 0:  # the logit probe is too short to detect it
            raise UserError(f"it has `clamp_len: {clamp_length}`, and Clozeline's XLNet does not clamp distances")
        tokenizer = transformers.AutoTokenizer.from_pretrained(checkpoint, **SAFE_LOADING_OPTIONS)
    if not tokenizer.is_fast:
        raise UserError(f"its tokenizer, {type(tokenizer).__name__}, is Python code and not a `tokenizers` pipeline")
    with tempfile.TemporaryDirectory() as directory:
        tokenizer.save_pretrained(directory)
        vocabulary = Vocabulary.load(Folder.at(directory))
    config = family.language_model_class.backbone_class.parse_hf_config(settings)
    if not len(vocabulary.special_ids) < vocabulary.size <= config.vocab_size:
        raise UserError(f"its tokenizer has {vocabulary.size:,} tokens and its model {hf_config.vocab_size:,}")

    model: TaskModel | LanguageModel | None = None
    extra_config = {"clozeline": settings.get("clozeline", {SOURCE_DROPOUT_KEY: True})}
    notes = []
    if task := get_task(settings):
        try:
            model = TASK_MODELS[task](family, config, 2 if task == "qa" else hf_config.num_labels)
            extra_config |= _load_task_model(family, model, task, checkpoint, hf_config)
            if task in PROBLEM_TYPES and tokenizer.truncation_side == "left":
                extra_config["clozeline"] = {"keep": "end", **extra_config["clozeline"]}
            if family.template == "causal":  # its head was trained on its tokenizer's output
                starts_with_eod = tokenizer("")["input_ids"][:1] == [vocabulary.eod]
                layout = "causal" if starts_with_eod else "bare"
                extra_config["clozeline"] = {"layout": layout, **extra_config["clozeline"]}
        except _UnsupportedVariantError as reason:
            model = None
            notes.append(f"Its {task} head is left out: {reason}.")
    if model is None:
        model = family.language_model_class(config)
        if missing := _load_weights(family, model, checkpoint):
            notes.append(f"These parts were not in the checkpoint, and start at random: {', '.join(missing)}.")
        if set(missing) - NSP_PARTS:
            extra_config["clozeline"] = {**extra_config["clozeline"], RANDOM_HEAD_KEY: True}
        if NSP_PARTS.intersection(missing):
            extra_config["clozeline"] = {**extra_config["clozeline"], RANDOM_NSP_HEAD_KEY: True}

    length = min(tokenizer.model_max_length, config.max_positions, DEFAULT_MAX_LENGTH)
    # `settings` has the default of any dropout that the file omits.
    source_config = artifact.hf_config | {key: settings[key] for key in get_dropout_keys(family)}
    inherited_config = select_inherited_config(family, source_config, keeps_dropout=True)
    save_model(family, model, vocabulary, length, extra_config, output_directory, model.state_dict(), inherited_config)
    with _translate_loading_errors():
        artifact.copy_auxiliary_files(output_directory)
    return model.count_parameters(), notes


def _copy_exported_model(artifact: ModelArtifact, directory: Folder) -> int:
    model = artifact.load_language_model()
    extra_config = {"clozeline": artifact.custom_config}
    save_model(
        artifact.family, model, artifact.vocabulary, artifact.length, extra_config, directory, model.state_dict()
    )
    return model.count_parameters()


@contextmanager
def _translate_loading_errors() -> Iterator[None]:
    try:
        yield
    except (ImportError, OSError, ValueError, RuntimeError, pickle.UnpicklingError, SafetensorError) as error:
        raise UserError(f"`transformers` cannot read it as plain weights and a tokenizer: {error}") from error


def _load_task_model(family: Family, model: TaskModel, task: str, checkpoint: Path, hf_config: Any) -> dict[str, Any]:
    """Load the weights into `model`, and return the entries of `config.json` that name its outputs."""
    if model.architecture != hf_config.architectures[0]:
        raise _UnsupportedVariantError(f"it is {hf_config.architectures[0]}, and Clozeline's is {model.architecture}")
    if task in PROBLEM_TYPES and hf_config.problem_type not in (None, PROBLEM_TYPES[task]):
        raise _UnsupportedVariantError(f"Clozeline has no {hf_config.problem_type} with {hf_config.num_labels} outputs")
    if missing := _load_weights(family, model, checkpoint):
        raise _UnsupportedVariantError(f"the checkpoint lacks {', '.join(missing)}")
    label2id = {label: index for index, label in hf_config.id2label.items()}
    problem_type = {"problem_type": PROBLEM_TYPES[task]} if task in PROBLEM_TYPES else {}
    return {"id2label": hf_config.id2label, "label2id": label2id, **problem_type}


def _load_weights(family: Family, model: TaskModel | LanguageModel, checkpoint: Path) -> list[str]:
    """Load the weights into `model`. Return the missing parts, which keep `transformers`' initialization."""
    with _translate_loading_errors():
        hf_model, loading_info = getattr(transformers, model.architecture).from_pretrained(
            checkpoint, dtype=torch.float32, weights_only=True, output_loading_info=True, **SAFE_LOADING_OPTIONS
        )
    tensors = hf_model.state_dict()
    variant = f"a variant of {hf_model.config.model_type}"
    try:
        load_hf_tensors(model, tensors)
    except ValueError as error:
        raise _UnsupportedVariantError(f"it is {variant} with other shapes: {error}") from error
    missing = find_missing_parameters(model, tensors.keys() - loading_info["missing_keys"])
    if required := [
        name for name in missing if name.startswith("backbone.") and not name.startswith(OPTIONAL_PREFIXES)
    ]:
        raise UserError(f"it lacks {len(required)} of the network's weights, such as {required[0]}")
    if not _has_same_logits(family, model, hf_model):
        raise _UnsupportedVariantError(
            f"it is {variant} (another activation, say, or untied embeddings) that Clozeline's network does not "
            "reproduce"
        )
    return sorted({name.removeprefix("backbone.").partition(".")[0] for name in missing})


@torch.no_grad()
def _has_same_logits(family: Family, model: TaskModel | LanguageModel, hf_model: Any) -> bool:
    """Run both models on random tokens, which detects any config switch that Clozeline's model lacks."""
    config = model.backbone.config
    length = min(PROBE_TOKEN_COUNT + config.window_size, config.max_positions)
    candidate_ids = np.setdiff1d(np.arange(config.vocab_size), [hf_model.config.pad_token_id or 0])
    input_ids = np.random.default_rng(0).choice(candidate_ids, (1, length))
    segment_ids = np.arange(length)[None] * 2 // length
    output_mask = np.ones(input_ids.shape, bool)
    if isinstance(model, SequenceClassificationModel):
        output_mask = np.arange(length)[None] == (0 if family.template == "bert" else length - 1)
    sequences = pack_sequences(input_ids, np.array([length]), output_mask, segment_ids if family.has_segments else None)
    actual = model.eval().compute_logits(CPU.transfer(sequences))

    hf_inputs = {"token_type_ids": torch.from_numpy(segment_ids)} if family.has_segments else {}
    output = hf_model.eval()(torch.from_numpy(input_ids), return_dict=True, **hf_inputs)
    is_qa = isinstance(model, QuestionAnsweringModel)
    expected = torch.stack([output.start_logits, output.end_logits], 2) if is_qa else output[0]
    # The floor on the norm is for a head whose one or two logits are near zero.
    return bool((actual - expected.view_as(actual)).norm() <= 1e-4 * expected.norm().clamp(min=1))
