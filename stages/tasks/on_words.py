"""Word vectors, ELMo or both as a model to fine-tune: a new BiLSTM reads them, and its folder carries them."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

import pyarrow as pa
import pyarrow.compute as pc

from pipeline.folder import Folder
from stages.model_io.artifact import CONFIG_FILE, WEIGHTS_FILE, ModelArtifact
from stages.model_io.character_ids import encode_characters
from stages.models.base import Model
from stages.models.bilstm import BiLstm
from stages.models.config import ModelConfig
from stages.models.elmo import Elmo
from stages.models.packing import PackedSequences
from stages.models.registry import BILSTM, Family
from stages.vectors.stored import MATRIX, Vectors
from stages.vectors.unknown import UnknownWords

ELMO = "elmo"


@dataclass(frozen=True)
class WordModel(ModelArtifact):
    vectors: Vectors | None
    unknown: UnknownWords | None
    elmo: ModelArtifact | None

    @classmethod
    def stored(cls, folder: Folder) -> Self:
        vectors, elmo = Vectors(folder) if Vectors.are_in(folder) else None, folder / ELMO
        return cls(
            folder,
            vectors,
            UnknownWords.load(folder) if vectors else None,
            ModelArtifact(elmo) if elmo.has(CONFIG_FILE) else None,
        )

    @property
    def family(self) -> Family:
        return BILSTM

    def load_weights(self, model: Model, optional: tuple[str, ...] = (), skipped: tuple[str, ...] = ()) -> None:
        super().load_weights(model, optional, skipped)
        self._attach_elmo(model)

    def _attach_elmo(self, model: Model) -> None:
        assert isinstance(model.backbone, BiLstm)
        if self.elmo:
            elmo = self.elmo.load_language_model().backbone.eval()
            assert isinstance(elmo, Elmo)
            model.backbone.compute_elmo_layers = elmo.compute_layer_outputs

    def add_input_features(self, sequences: PackedSequences, rows: pa.Table) -> PackedSequences:
        unknown_words = pc.list_flatten(rows["unknown"].combine_chunks())
        token_ids = sequences.input_ids
        if self.vectors and self.unknown:
            sequences = sequences._replace(word_vectors=self.vectors.matrix[token_ids])
            sequences.word_vectors[token_ids == self.vocabulary.unk] = self.unknown(unknown_words)
        if self.elmo:
            sequences = sequences._replace(character_ids=encode_characters(self.vocabulary, token_ids, unknown_words))
        return sequences

    def copy_auxiliary_files(self, directory: Folder) -> None:
        if self.vectors and self.unknown:
            self.vectors.folder.copy(MATRIX, directory)
            self.unknown.save(directory)
        if self.elmo:
            for name in (CONFIG_FILE, WEIGHTS_FILE):
                self.elmo.directory.copy(name, directory / ELMO)


@dataclass(frozen=True)
class NewWordModel(WordModel):
    """Its folder is that of the vectors or of ELMo, and gives only the vocabulary."""

    layers: int
    width: int

    @cached_property
    def hf_config(self) -> dict[str, Any]:
        elmo = self.elmo and self.elmo.config
        inputs = (self.vectors.width if self.vectors else 0) + (2 * elmo.hidden_size if elmo else 0)
        mixed = elmo.num_layers + 1 if elmo else 0
        config = ModelConfig(self.vocabulary.size, self.layers, self.width, 1, inputs, num_elmo_layers=mixed)
        return BiLstm.format_hf_config(config)

    def load_weights(self, model: Model, optional: tuple[str, ...] = (), skipped: tuple[str, ...] = ()) -> None:
        self._attach_elmo(model)


def are_vectors(folder: Folder) -> bool:
    """Whether the folder has word vectors and no network."""
    return Vectors.are_in(folder) and not folder.has(CONFIG_FILE)


def open_model(folder: Folder) -> ModelArtifact:
    model = ModelArtifact(folder)
    return WordModel.stored(folder) if BILSTM.config_signature.items() <= model.hf_config.items() else model
