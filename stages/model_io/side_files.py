"""The files beside a checkpoint's config, weights and tokenizer that a model derived from it keeps."""

from fnmatch import fnmatchcase
from io import BytesIO

from pipeline.folder import Folder
from stages.models.registry import Task, get_task

MODULES_FILE = "modules.json"
MODULE_PATTERNS = tuple(f"[0-9]_*/*{suffix}" for suffix in (".json", ".txt", ".safetensors", "pytorch_model.bin"))
"""sentence-transformers saves each module after the first in `INDEX_CLASS/`, such as `1_Pooling/`."""
SENTENCE_TRANSFORMERS_PATTERNS = (MODULES_FILE, "config_sentence_transformers.json", "sentence_*_config.json")
LICENSE_PATTERNS = ("LICENSE*", "NOTICE*")
GENERATION_FILE = "generation_config.json"
PICKLE_FILE = "pytorch_model.bin"


def matches_any(name: str, patterns: tuple[str, ...]) -> bool:
    """Return whether the relative path `name` matches one of `patterns`."""
    return any(fnmatchcase(name, pattern) for pattern in patterns)


def copy_side_files(source: Folder, destination: Folder) -> None:
    """Copy the side files of the model in `source` that apply to the model that is already in `destination`."""
    task = get_task(destination.read_json("config.json"))
    patterns: tuple[str, ...] = LICENSE_PATTERNS
    if task in (None, "translation"):
        patterns += (GENERATION_FILE,)
    if source.has(MODULES_FILE) and _do_modules_apply(source, task):
        patterns += (*SENTENCE_TRANSFORMERS_PATTERNS, *MODULE_PATTERNS)
    names = [name for name in source.sizes() if matches_any(name, patterns)]
    for name in names:
        if not name.endswith(PICKLE_FILE):
            source.copy(name, destination)
        elif (converted_name := name.removesuffix(PICKLE_FILE) + "model.safetensors") not in names:
            destination.write(converted_name, _convert_pickle(source.read(name)))


def _do_modules_apply(source: Folder, task: Task | None) -> bool:
    """Pooling reads the backbone, which every derived model has. A cross-encoder's modules read its head."""
    has_pooling = any("Pooling" in module.get("type", "") for module in source.read_json(MODULES_FILE))
    return has_pooling or get_task(source.read_json("config.json")) == task


def _convert_pickle(content: bytes) -> bytes:
    """Return the tensors as safetensors, so that no export or MLflow model holds a pickle."""
    import safetensors.torch
    import torch

    tensors = torch.load(BytesIO(content), map_location="cpu", weights_only=True)
    return safetensors.torch.save({name: tensor.contiguous() for name, tensor in tensors.items()})
