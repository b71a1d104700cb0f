"""BERT (Devlin et al. 2019)."""

from typing import Any, ClassVar

from torch import Tensor, nn
from torch.nn import functional

from stages.models.attention_init import (
    BIDIRECTIONAL_OFFSETS,
    get_lower_attention_layers,
    init_local_attention_absolute,
)
from stages.models.base import HfWeightSpec, LossSums, MaskedLanguageModel, TransformerBackbone
from stages.models.config import ModelConfig
from stages.models.devices import to_autocast_dtype
from stages.models.dropout import Dropout
from stages.models.layers import FeedForward, LayerNorm, SelfAttention, TransformerBlock
from stages.models.loss import OutputLayer
from stages.models.packing import IGNORE_INDEX, Batch, PackedSequences


class Bert(TransformerBackbone):
    """A post-norm encoder with learned position and segment embeddings."""

    architecture = "Bert"
    config_keys: ClassVar[dict[str, tuple[str, ...]]] = {
        "vocab_size": ("vocab_size",),
        "num_layers": ("num_hidden_layers",),
        "hidden_size": ("hidden_size",),
        "num_heads": ("num_attention_heads",),
        "intermediate_size": ("intermediate_size",),
        "max_positions": ("max_position_embeddings",),
        "dropout": ("hidden_dropout_prob", "attention_probs_dropout_prob"),
        "norm_epsilon": ("layer_norm_eps",),
    }
    config_constants: ClassVar[dict[str, Any]] = {"hidden_act": "gelu", "type_vocab_size": 2}
    hf_weight_map: ClassVar[dict[str, HfWeightSpec]] = {
        "backbone.token_embedding": HfWeightSpec("bert.embeddings.word_embeddings"),
        "backbone.position_embedding": HfWeightSpec("bert.embeddings.position_embeddings"),
        "backbone.segment_embedding": HfWeightSpec("bert.embeddings.token_type_embeddings"),
        "backbone.norm": HfWeightSpec("bert.embeddings.LayerNorm"),
        "backbone.blocks.{}.attention.query": HfWeightSpec("bert.encoder.layer.{}.attention.self.query"),
        "backbone.blocks.{}.attention.key": HfWeightSpec("bert.encoder.layer.{}.attention.self.key"),
        "backbone.blocks.{}.attention.value": HfWeightSpec("bert.encoder.layer.{}.attention.self.value"),
        "backbone.blocks.{}.attention.output": HfWeightSpec("bert.encoder.layer.{}.attention.output.dense"),
        "backbone.blocks.{}.attention_norm": HfWeightSpec("bert.encoder.layer.{}.attention.output.LayerNorm"),
        "backbone.blocks.{}.feed_forward.up": HfWeightSpec("bert.encoder.layer.{}.intermediate.dense"),
        "backbone.blocks.{}.feed_forward.down": HfWeightSpec("bert.encoder.layer.{}.output.dense"),
        "backbone.blocks.{}.feed_forward_norm": HfWeightSpec("bert.encoder.layer.{}.output.LayerNorm"),
        "backbone.pooler": HfWeightSpec("bert.pooler.dense"),
        "transform": HfWeightSpec("cls.predictions.transform.dense"),
        "transform_norm": HfWeightSpec("cls.predictions.transform.LayerNorm"),
        "output": HfWeightSpec("cls.predictions"),
        "next_sentence": HfWeightSpec("cls.seq_relationship"),
        "classifier": HfWeightSpec("classifier"),
        "tagger": HfWeightSpec("classifier"),
        "span": HfWeightSpec("qa_outputs"),
    }

    def __init__(self, config: ModelConfig, has_pooler: bool) -> None:
        super().__init__(config, has_pooler)
        self.token_embedding = nn.Embedding(config.vocab_size, config.hidden_size)
        self.position_embedding = nn.Embedding(config.max_positions, config.hidden_size)
        self.segment_embedding = nn.Embedding(2, config.hidden_size)
        self.norm = LayerNorm(config.hidden_size, config.norm_epsilon)
        self.dropout = Dropout(config.dropout)
        self.blocks = nn.ModuleList(
            TransformerBlock(config, SelfAttention(config), FeedForward(config, "gelu"))
            for _ in range(config.num_layers)
        )
        if has_pooler:
            self.pooler = nn.Linear(config.hidden_size, config.hidden_size)

    def forward(self, sequences: PackedSequences) -> Tensor:
        embeddings = (
            self.token_embedding(sequences.input_ids)
            + self.position_embedding(sequences.position_ids)
            + self.segment_embedding(sequences.segment_ids)
        )
        hidden_states = self.dropout(to_autocast_dtype(self.norm(embeddings)))
        for block, metadata in zip(self.blocks, self.build_layer_metadata(sequences), strict=True):
            hidden_states = block(hidden_states, metadata)
        return hidden_states

    def pool_output(self, hidden_states: Tensor) -> Tensor:
        return self.pooler(hidden_states).tanh()

    def init_local_attention(self) -> None:
        layers = get_lower_attention_layers(self.blocks)
        init_local_attention_absolute(self.token_embedding, self.position_embedding, layers, BIDIRECTIONAL_OFFSETS)


class BertLanguageModel(MaskedLanguageModel):
    """Masked-token and next-sentence prediction (section 3.1)."""

    backbone_class = Bert
    head_name = "ForPreTraining"
    backbone: Bert

    def __init__(self, config: ModelConfig) -> None:
        super().__init__(config)
        self.backbone = Bert(config, has_pooler=True)
        self.transform = nn.Linear(config.hidden_size, config.hidden_size)
        self.transform_norm = LayerNorm(config.hidden_size, config.norm_epsilon)
        self.output = OutputLayer(config)
        self.next_sentence = nn.Linear(config.hidden_size, 2)

    def forward(self, batch: Batch, memory: Tensor | None = None) -> tuple[LossSums, None]:
        """The outputs of each sequence are its CLS token and then its targets."""
        hidden_states = self.backbone(batch.sequences)
        target_states = self._apply_transform(hidden_states.index_select(0, batch.target_indices))
        cls_states = hidden_states.index_select(0, batch.sequences.output_padding_index.gather_index[:, 0])
        nsp_logits = self.next_sentence(self.backbone.pool_output(cls_states)).float()
        nsp_labels = batch.extras["nsp_labels"]
        sums = {
            "loss": self.compute_loss(target_states, batch.labels),
            "nsp_loss": functional.cross_entropy(nsp_logits, nsp_labels, ignore_index=IGNORE_INDEX, reduction="sum"),
            "nsp_accuracy": (nsp_logits.argmax(1) == nsp_labels).sum(),
        }
        return sums, None

    def compute_logits(self, sequences: PackedSequences) -> Tensor:
        return self.project_to_vocabulary(self._apply_transform(self.backbone(sequences)))

    def _apply_transform(self, hidden_states: Tensor) -> Tensor:
        return self.transform_norm(functional.gelu(self.transform(hidden_states)))
