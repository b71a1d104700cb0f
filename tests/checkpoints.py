"""Tiny checkpoints as `transformers` writes them, with the tokenizer pipelines of the published ones."""

import json
from functools import cache

import tokenizers
import transformers

from stages.load import Load
from tests.harness import run_stage
from tests.reference import randomised
from tests.toy import reviews

TEXTS = (*(text for text, _ in reviews(50)), "我们非常喜欢这个手机", "abcdefghijklmnopqrstuvwxyz (-)")
ROLES = {f"{role}_token": f"[{role.upper()}]" for role in ("unk", "cls", "sep", "pad", "mask")}
ENCODER = {"num_hidden_layers": 2, "hidden_size": 16, "num_attention_heads": 2, "intermediate_size": 24}
CONFIGS = {
    "bert": {"model_type": "bert", **ENCODER, "max_position_embeddings": 64},
    "modernbert": {
        "model_type": "modernbert",
        **ENCODER,
        "num_hidden_layers": 4,
        "local_attention": 6,
        "global_attn_every_n_layers": 2,
        "global_rope_theta": 500.0,
        "local_rope_theta": 20.0,
        "max_position_embeddings": 64,
        **{f"{role}_token_id": None for role in ("bos", "eos", "cls", "sep")},
    },
    "xlnet": {"model_type": "xlnet", "n_layer": 2, "d_model": 16, "n_head": 2, "d_inner": 24},
    "gpt": {"model_type": "gpt2", "n_layer": 2, "n_embd": 16, "n_head": 2, "bos_token_id": 0, "eos_token_id": 0},
}


@cache
def tokenizer_of(family):
    if family == "bert":
        trainer = tokenizers.BertWordPieceTokenizer()
        trainer.train_from_iterator(TEXTS, 100, min_frequency=1, show_progress=False)
        return transformers.BertTokenizer(vocab=trainer.get_vocab())
    if family == "xlnet":
        trainer = tokenizers.SentencePieceUnigramTokenizer()
        special = ["<unk>", "<s>", "</s>", "<cls>", "<sep>", "<pad>", "<mask>", "<eod>", "<eop>"]
        trainer.train_from_iterator(TEXTS, 70, False, special, unk_token="<unk>")
        return transformers.XLNetTokenizer(vocab=list(map(tuple, json.loads(trainer.to_str())["model"]["vocab"])))
    trainer = tokenizers.ByteLevelBPETokenizer(unicode_normalizer="nfc" if family == "modernbert" else None)
    trainer.train_from_iterator(TEXTS, 290, special_tokens=["<|endoftext|>"], show_progress=False)
    backend = tokenizers.Tokenizer.from_str(trainer.to_str())
    if family == "gpt":
        model = json.loads(backend.to_str())["model"]
        return transformers.GPT2Tokenizer(vocab=model["vocab"], merges=list(map(tuple, model["merges"])))
    backend.add_tokens(["|||IP_ADDRESS|||", "    ", "   ", "  ", "[unused0]"])
    return transformers.PreTrainedTokenizerFast(tokenizer_object=backend, **ROLES)


def write_checkpoint(folder, family, model_class, **settings):
    """It has a few more embeddings than tokens."""
    tokenizer = tokenizer_of(family)
    sizes = {"vocab_size": len(tokenizer) + 3, "pad_token_id": tokenizer.pad_token_id}
    config = transformers.AutoConfig.for_model(**CONFIGS[family] | sizes | settings)
    model = randomised(getattr(model_class, "from_config", model_class)(config)).eval()
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return model


def load(folder):
    return run_stage(Load(source=f"{folder}/*"), folder.with_name(f"{folder.name}-loaded"))


def reloaded(model, folder):
    """The weights that `load` stores for one of our own models, whose config it must keep."""
    loaded = run_stage(Load(source=f"{model.folder.path}/*.*"), folder).folder
    assert loaded.read_json("config.json") == model.folder.read_json("config.json")
    return loaded.read("model.safetensors")
