"""Checkpoints that `transformers` wrote, and continuing from them."""

import json
import pickle
import random
import re
import shutil

import huggingface_hub
import numpy as np
import pyarrow as pa
import pytest
import tokenizers
import torch
import transformers

from pipeline.errors import UserError
from pipeline.folder import Folder
from pipeline.plan import Planner
from pipeline.shipment import Request, pack
from pipeline.spec import parse_spec
from pipeline.stage import Artifact, Result
from stages.evaluate import Evaluate
from stages.load import Load
from stages.pretrain import Pretrain
from stages.tokenization.encoding import encode
from stages.tokenization.vocabulary import Vocabulary
from stages.training.checkpoints import find_checkpoints
from tests.checkpoints import CONFIGS, load, tokenizer_of, write_checkpoint
from tests.gloo import GlooWorkers
from tests.harness import run_stage
from tests.reference import bert_losses, load_whole, randomised
from tests.toy import corpus_of, reviews, shards_of, stored_rows
from tests.training import pretrain, read_history, weights

TEXTS = [text for text, _ in reviews(50)]
BERT = {"num_hidden_layers": 2, "hidden_size": 16, "num_attention_heads": 2, "intermediate_size": 24}


def write_bert(folder, model_class=transformers.BertForPreTraining, **settings):
    """As the oldest public ones are: the tokenizer is a bare list of pieces."""
    trainer = tokenizers.BertWordPieceTokenizer()
    trainer.train_from_iterator(TEXTS, 80, show_progress=False)
    config = transformers.BertConfig(vocab_size=trainer.get_vocab_size(), max_position_embeddings=64, **BERT | settings)
    model = randomised(model_class(config)).eval()
    model.save_pretrained(folder)
    trainer.save_model(str(folder))
    return model


def score(folder, model, rows):
    return run_stage(Evaluate(model="model", shards="rows", precision="fp32"), folder, model=model, rows=rows).result


def test_a_submitted_checkpoint_loads_as_it_does_at_home(tmp_path):
    write_bert(tmp_path / "bert")
    (spec := tmp_path / "pipeline.yaml").write_text("stages: {base: {uses: load, source: ./bert}}")
    overrides = [f"store={tmp_path}/store", "tracking=http://127.0.0.1:1"]
    shipment = pack(parse_spec(spec.read_bytes(), spec, overrides), spec, overrides, Request())
    planner = Planner(shipment.spec(Folder.at(tmp_path / "store"), tmp_path / "state"))
    there = run_stage(planner.spec.node("base").stage, tmp_path / "there", files=planner.sources.files)
    torch.testing.assert_close(weights(there), weights(load(tmp_path / "bert")), rtol=0, atol=0)


@torch.no_grad()
def test_a_loaded_bert_scores_our_shards_as_the_original_does(tmp_path, toy_corpus):
    original = write_bert(tmp_path / "bert")
    base = load(tmp_path / "bert")
    rows = shards_of(tmp_path / "rows", {**toy_corpus, "vocab": base}, length=32)
    metrics = score(tmp_path / "score", base, rows).metrics
    expected = [loss.item() for loss in bert_losses(original, stored_rows(rows, "validation"))]
    assert [metrics["loss"], metrics["nsp_loss"]] == pytest.approx(expected, abs=1e-4)
    assert not base.result.notes
    load_whole(transformers.BertForPreTraining, base)


@torch.no_grad()
def test_a_loaded_gpt2_has_the_originals_ids_and_loss(tmp_path, toy_corpus):
    trainer = tokenizers.ByteLevelBPETokenizer()
    trainer.train_from_iterator(TEXTS, 300, special_tokens=["<|endoftext|>"], show_progress=False)
    config = transformers.GPT2Config(
        vocab_size=trainer.get_vocab_size(), n_layer=2, n_embd=16, n_head=2, n_positions=64
    )
    original = randomised(transformers.GPT2LMHeadModel(config)).eval()
    original.save_pretrained(tmp_path / "gpt2")
    trainer.save_model(str(tmp_path / "gpt2"))
    base = load(tmp_path / "gpt2")
    rows = shards_of(tmp_path / "rows", {**toy_corpus, "vocab": base}, objective="causal", length=64)
    each = [torch.tensor([tokens]) for tokens in stored_rows(rows, "validation")["tokens"].to_pylist()]
    first = each[0][0, 1:].tolist()
    first = first[: first.index(0)] if 0 in first else first
    assert trainer.encode(trainer.decode(first)).ids == first
    logits = torch.cat([original(tokens[:, :-1]).logits[0] for tokens in each])
    expected = torch.nn.functional.cross_entropy(logits, torch.cat([tokens[0, 1:] for tokens in each]))
    assert score(tmp_path / "score", base, rows).metrics["loss"] == pytest.approx(expected.item(), abs=1e-4)


def test_an_export_loads_as_it_was(tmp_path, toy_bert):
    shutil.copytree(toy_bert.folder.path, tmp_path / "exported")
    again = load(tmp_path / "exported")
    for name in ("config.json", "model.safetensors", "tokenizer.json"):
        assert again.folder.read(name) == toy_bert.folder.read(name)


def test_missing_heads_are_named(tmp_path):
    write_bert(tmp_path / "bert", transformers.BertForMaskedLM)
    assert "next_sentence, pooler" in load(tmp_path / "bert").result.notes[0]


def test_an_untrained_next_sentence_head_is_not_scored(tmp_path, toy_corpus):
    write_bert(tmp_path / "bert", transformers.BertForMaskedLM)
    base = load(tmp_path / "bert")
    inputs = {**toy_corpus, "vocab": base}
    pairs = shards_of(tmp_path / "pairs", inputs, length=32)
    documents = shards_of(tmp_path / "documents", inputs, length=32, nsp=False)
    stage = Pretrain(init="base", shards="rows", steps=0, validation_rows=2)
    child = run_stage(stage, tmp_path / "child", workers=GlooWorkers(), base=base, rows=documents)
    for name, model in {"base": base, "child": child}.items():
        assert set(score(tmp_path / f"{name}-score", model, pairs).metrics) == {"loss", "unigram_loss", "perplexity"}


def test_a_loaded_classifier_keeps_its_truncation_side(tmp_path):
    write_checkpoint(tmp_path / "bert", "bert", transformers.BertForSequenceClassification)
    source = Folder.at(tmp_path / "bert")
    source.write_json("tokenizer_config.json", source.read_json("tokenizer_config.json") | {"truncation_side": "left"})
    loaded = load(tmp_path / "bert").folder
    assert loaded.read_json("config.json")["clozeline"]["keep"] == "end"
    assert loaded.read_json("tokenizer_config.json")["truncation_side"] == "left"


def test_xlnet_with_clamped_distances_is_refused(tmp_path):
    write_checkpoint(tmp_path / "xlnet", "xlnet", transformers.XLNetLMHeadModel, clamp_len=100)
    with pytest.raises(UserError, match="clamp_len: 100"):
        load(tmp_path / "xlnet")


def test_xlnet_special_tokens_in_a_text_stay_text(tmp_path):
    write_checkpoint(tmp_path / "xlnet", "xlnet", transformers.XLNetLMHeadModel)
    vocabulary = Vocabulary.load(load(tmp_path / "xlnet").folder)
    texts = ["a <sep> b<cls> <s>old</s> <eod> <mask>", TEXTS[0]]
    for instance in (vocabulary, pickle.loads(pickle.dumps(vocabulary))):
        tokens = encode(instance, pa.array(texts))
        assert np.intersect1d(tokens.ids, instance.special_ids).tolist() == [instance.unk]  # for the brackets
        assert tokens.ids[tokens.offsets[1] :].tolist() == tokenizer_of("xlnet").encode(
            texts[1], add_special_tokens=False
        )
        assert instance.token(instance.sep) == instance.decode([instance.sep]) == "<sep>"


@pytest.mark.parametrize(
    "variant", [{"hidden_act": "relu"}, {"is_decoder": True}, {"tie_word_embeddings": False}, {"type_vocab_size": 3}]
)
def test_a_variant_that_we_would_compute_wrongly_is_refused(tmp_path, variant):
    write_bert(tmp_path / "bert", **variant)
    with pytest.raises(UserError, match="variant of bert"):
        load(tmp_path / "bert")


class Touches:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return self.path.touch, ()


def test_a_pickle_gives_its_tensors_and_neither_it_nor_the_checkpoints_code_is_run(tmp_path):
    folder, touched = tmp_path / "bert", tmp_path / "touched"
    state = write_bert(folder).state_dict()
    (folder / "model.safetensors").unlink()
    (folder / "custom.py").write_text(f"open({str(touched)!r}, 'w')")
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"auto_map": {"AutoConfig": "custom.Config"}}))
    torch.save(state, folder / "pytorch_model.bin")
    assert all(torch.equal(tensor, state[name]) for name, tensor in weights(load(folder)).items())
    torch.save(state | {"extra": Touches(touched)}, folder / "pytorch_model.bin")
    with pytest.raises(UserError, match="plain weights"):
        load(folder)
    assert not touched.exists()


def test_a_name_on_the_hub_is_recorded_as_a_commit_and_revision_holds_it(tmp_path, monkeypatch):
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    cached, old, new = tmp_path / "models--someone--bert", "a" * 40, "b" * 40
    write_checkpoint(cached / "snapshots" / old, "bert", transformers.BertForPreTraining)
    write_checkpoint(cached / "snapshots" / new, "bert", transformers.BertForPreTraining, num_hidden_layers=1)
    (cached / "refs").mkdir()
    (cached / "refs/main").write_text(new)
    for revision, commit, layers in ((None, new, 1), (old, old, 2)):
        loaded = run_stage(Load(source="someone/bert", revision=revision), tmp_path / commit)
        assert loaded.folder.read_json("origin.json") == {"source": "someone/bert", "commit": commit}
        assert commit in loaded.result.notes[0]
        assert loaded.folder.read_json("config.json")["num_hidden_layers"] == layers


def test_a_checkpoint_that_lacks_part_of_its_network_is_refused(tmp_path):
    write_bert(tmp_path / "bert")
    config = json.loads((tmp_path / "bert/config.json").read_text())
    (tmp_path / "bert/config.json").write_text(json.dumps(config | {"num_hidden_layers": 3}))
    with pytest.raises(UserError, match="lacks 16 of the network's weights"):
        load(tmp_path / "bert")


@pytest.mark.parametrize("family", CONFIGS)
def test_each_family_continues_and_keeps_its_tokenizers_ids(tmp_path, toy_corpus, family):
    masked = family.endswith("bert")
    auto_class = transformers.AutoModelForMaskedLM if masked else transformers.AutoModelForCausalLM
    write_checkpoint(tmp_path / "theirs", family, auto_class)
    base = load(tmp_path / "theirs")
    objective = "mlm" if masked else "plm" if family == "xlnet" else "causal"
    rows = shards_of(tmp_path / "rows", {**toy_corpus, "vocab": base}, objective=objective, length=32)
    more = continued(tmp_path / "more", base, rows, steps=2, validation_rows=8)
    assert weights(more).keys() == weights(base).keys()

    text = "The   old cafe\u0301 (|||IP_ADDRESS|||) hides ``music'', 我们喜欢."
    ours = encode(Vocabulary.load(more.folder), pa.array([text])).ids.tolist()
    for folder in (tmp_path / "theirs", more.folder.path):
        assert transformers.AutoTokenizer.from_pretrained(folder)(text, add_special_tokens=False).input_ids == ours


@pytest.mark.parametrize("family", ["bert", "modernbert", "xlnet"])
def test_whole_words_are_masked_with_a_loaded_vocabulary(tmp_path, family):
    words = ["swampgarden", "musicnoise", "喜欢", "手机", "非常"]
    chance = random.Random(0)
    inputs = corpus_of(tmp_path, [" ".join(chance.choices(words, k=8)) for _ in range(150)])
    tokenizer_of(family).save_pretrained(tmp_path / "base")
    inputs["vocab"] = Artifact(Folder.at(tmp_path / "base"), Result())
    shards = shards_of(tmp_path / "rows", inputs, nsp=False, whole_words=True, length=512)
    vocabulary, masked = Vocabulary.load(inputs["vocab"].folder), set()
    for row in stored_rows(shards).to_pylist():
        targets = np.array(row["targets"])
        for run in np.split(targets, np.flatnonzero(np.diff(targets) > 1) + 1):
            if run[0] > 1 and run[-1] < len(row["tokens"]) - 2:  # a row's ends may cut a word
                masked.add(vocabulary.decode(np.take(row["tokens"], run)).replace(" ", ""))
    assert set(words) <= masked
    assert all(re.fullmatch(f"({'|'.join(words)})*", run) for run in masked)
    assert all(len(vocabulary.tokenizer.encode(word).ids) > 1 for word in words)


def continued(folder, base, rows, **options):
    stage = Pretrain(init="base", shards="rows", precision="fp32", batch_size=8, **options)
    return run_stage(stage, folder, workers=GlooWorkers(), base=base, rows=rows)


def test_init_takes_the_weights_and_starts_a_new_schedule(tmp_path, toy_bert, toy_corpus):
    longer = shards_of(tmp_path / "rows", toy_corpus, length=96)
    torch.testing.assert_close(weights(continued(tmp_path / "none", toy_bert, longer, steps=0)), weights(toy_bert))
    options = {"steps": 4, "warmup": 0.5, "learning_rate": 0.002, "log_steps": 1, "checkpoint_steps": 4}
    second = continued(tmp_path / "second", toy_bert, longer, **options)
    history = read_history(find_checkpoints([Folder.at(tmp_path / "second/work")])[-1])
    assert [rate for _, rate in history["train_learning_rate"]] == pytest.approx([0.001, 0.002, 0.002, 0.00125])
    assert second.folder.read_json("tokenizer_config.json")["model_max_length"] == 96


@pytest.mark.parametrize("memory_length", [0, 5])
def test_init_keeps_the_memory_length_unless_it_is_set(tmp_path, toy_stream, memory_length):
    parent = pretrain(tmp_path / "parent", toy_stream, family="transformer-xl", memory=memory_length, steps=0)
    for expected, options in {memory_length: {}, 7: {"memory": 7}}.items():
        stage = Pretrain(init="parent", shards="rows", steps=0, validation_rows=2, **options)
        child = run_stage(stage, tmp_path / str(expected), workers=GlooWorkers(), parent=parent, rows=toy_stream)
        assert child.folder.read_json("config.json")["mem_len"] == expected


def test_init_refuses_another_vocabulary_or_family(tmp_path, toy_bert, toy_masks, toy_stream):
    write_bert(tmp_path / "bert")
    with pytest.raises(UserError, match="different vocabularies"):
        continued(tmp_path / "one", load(tmp_path / "bert"), toy_masks)
    with pytest.raises(UserError, match="set `family: bert`"):
        continued(tmp_path / "two", toy_bert, toy_stream, family="gpt")


@pytest.mark.parametrize(("family", "head"), [("bert", "BertForMaskedLM"), ("gpt", "GPT2LMHeadModel")])
def test_spare_embeddings_are_never_predicted(tmp_path, family, head):
    tokens = len(tokenizer_of(family))
    write_checkpoint(tmp_path / "theirs", family, getattr(transformers, head), vocab_size=50 * tokens)
    options = {"top": tokens} if family == "bert" else {"temperature": 100, "max_tokens": 8}
    (answer,) = Load(source="x").predict(load(tmp_path / "theirs"), ["a [MASK]"], options)
    if family == "bert":
        assert all(guess["token"] for guess in answer.data["masks"][0])
    else:
        assert len(answer.data["generated"]) >= 6
