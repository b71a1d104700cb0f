"""ELMo, and the AWD-LSTM with ULMFiT's ways of tuning."""

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch

from pipeline.errors import UserError
from stages.corpus.examples import Examples
from stages.dataset import Dataset
from stages.evaluate import Evaluate
from stages.finetune import Finetune
from stages.model_io.artifact import ModelArtifact
from stages.models import elmo
from stages.models.awd_lstm import AwdLstmLanguageModel
from stages.models.config import ModelConfig
from stages.models.devices import CPU, Device
from stages.models.packing import Batch, pack_concatenated
from stages.objectives.shards import Shards
from stages.pretrain import Pretrain
from stages.tasks.running import network_of, task_in
from stages.tokenization.vocabulary import Vocabulary
from tests.checkpoints import reloaded
from tests.gloo import GlooWorkers
from tests.harness import run_stage
from tests.reference import copy_lstm, randomised
from tests.toy import corpus_of, dataset_of, reviews, shards_of, stored_rows, write_conll
from tests.training import assert_resumes_bit_for_bit, assert_same_model, pretrain, resume_on_changing_workers, weights

FP32 = {"precision": "fp32"}


@pytest.fixture(scope="module")
def words(tmp_path_factory):
    texts = [f"{text} The rare{number} hides." for number, (text, _) in enumerate(reviews(200))]
    return corpus_of(tmp_path_factory.mktemp("words"), texts, kind="word")


@pytest.fixture(scope="module")
def streams(tmp_path_factory, words):
    options = {"objective": "causal", "length": 12}
    ways = ("forward", "backward", "both")
    return {way: shards_of(tmp_path_factory.mktemp(way), words, direction=way, **options) for way in ways}


@pytest.fixture(scope="module")
def toy_elmo(tmp_path_factory, streams):
    options = {"steps": 80, "batch_size": 16, "learning_rate": 0.02, "log_steps": 40}
    return pretrain(tmp_path_factory.mktemp("elmo"), streams["both"], family="elmo", **options)


@pytest.fixture(scope="module")
def toy_lstm(tmp_path_factory, streams):
    options = {"steps": 60, "batch_size": 16, "learning_rate": 0.02, "log_steps": 30}
    return pretrain(tmp_path_factory.mktemp("lstm"), streams["forward"], family="awd-lstm", **options)


def finetune(folder, model, data, workers=1, **options):
    stage = Finetune(model="model", dataset="data", **FP32 | options)
    return run_stage(stage, folder, workers=GlooWorkers(workers), model=model, data=data)


@pytest.mark.parametrize(("family", "way"), [("elmo", "both"), ("awd-lstm", "forward")])
def test_it_resumes_exactly_on_changing_workers_with_the_state_of_each_lane(tmp_path, streams, family, way):
    unbroken = pretrain(tmp_path / "one", streams[way], family=family)
    assert_same_model(unbroken, resume_on_changing_workers(tmp_path, streams[way], family=family))
    assert_resumes_bit_for_bit(tmp_path, streams[way], family=family)


@torch.no_grad()
def test_neither_of_elmos_directions_sees_the_word_that_it_predicts(streams):
    objective = Shards(streams["both"].folder).objective
    network = randomised(elmo.ElmoLanguageModel(ModelConfig(objective.vocabulary.size, 2, 8, 1, 12, memory_length=1)))
    rows = pa.concat_tables(stored_rows(streams["both"], stream=stream).slice(0, 1) for stream in (0, 1))
    before = network.compute_hidden_states(CPU.transfer(objective.batch(rows)), None)[0].view(2, 12, -1)
    for lane, tokens in enumerate(rows["tokens"].to_pylist()):
        place = next(at for at in range(4, 12) if tokens[at] not in (objective.vocabulary.unk, 7))
        changed = rows.to_pylist()
        changed[lane]["tokens"][place] = 7
        after = network.compute_hidden_states(
            CPU.transfer(objective.batch(pa.Table.from_pylist(changed, rows.schema))), None
        )[0].view(2, 12, -1)
        moved = (after - before).abs().amax(2) > 1e-6  # the state at `place` - 1 predicts it
        assert (moved[lane, place].item(), moved[lane, :place].any().item(), moved[1 - lane].any().item()) == (
            True,
            False,
            False,
        )


@torch.no_grad()
def test_elmos_layers_for_a_task_are_those_that_each_direction_was_trained_with(streams):
    objective = Shards(streams["both"].folder).objective
    network = randomised(elmo.ElmoLanguageModel(ModelConfig(objective.vocabulary.size, 2, 8, 1, 12)))
    end, text = objective.vocabulary.eod, [9, 7, 12, 8]
    rows = pa.table(
        {
            "tokens": [[end, *text, end], [end, *text[::-1], end]],
            "unknown": pa.array([[], []], pa.list_(pa.string())),
            "backward": [False, True],
        }
    )
    batch = CPU.transfer(objective.batch(rows))
    forward, backward = network.compute_hidden_states(batch, None)[0].view(2, 5, -1)[:, 1:]
    torch.testing.assert_close(
        network.backbone.compute_layer_outputs(batch.sequences)[-1, 1:5], torch.cat([forward, backward.flip(0)], 1)
    )


@torch.no_grad()
def test_elmos_loss_each_way_is_not_rounded_in_bf16(streams):
    objective = Shards(streams["both"].folder).objective
    network = randomised(elmo.ElmoLanguageModel(ModelConfig(objective.vocabulary.size, 1, 8, 1, 12)))
    rows = pa.concat_tables(stored_rows(streams["both"], stream=stream).slice(0, 9) for stream in (0, 1))
    with Device.select(False, "bf16").autocast():
        sums, _ = network(CPU.transfer(objective.batch(rows)))
    assert sums["forward_loss"].item() + sums["backward_loss"].item() == pytest.approx(sums["loss"].item(), rel=1e-5)


@torch.no_grad()
def test_elmo_reads_on_in_each_lane_and_a_short_row_leaves_no_state(streams):
    objective = Shards(streams["both"].folder).objective
    network = randomised(elmo.ElmoLanguageModel(ModelConfig(objective.vocabulary.size, 2, 8, 1, 12, memory_length=1)))

    def run(lanes, memory=None):
        unknown = pa.array([[], []], pa.list_(pa.string()))
        rows = pa.table({"tokens": lanes, "unknown": unknown, "backward": [True, False]})
        return network(CPU.transfer(objective.batch(rows)), memory)

    text = [7 + number % 9 for number in range(25)]
    first, memory = run([text[:13], text[:13]])
    second, memory = run([text[12:], text[12:20]], memory)
    torch.testing.assert_close(first["loss"] + second["loss"], run([text, text[:20]])[0]["loss"])
    assert memory.flatten(1).any(1).tolist() == [True, False]


def test_one_long_text_does_not_pad_the_others_of_elmos_answers(toy_elmo, monkeypatch):
    cells, layers_of = [], elmo.Elmo.compute_layer_outputs
    monkeypatch.setattr(
        elmo.Elmo,
        "compute_layer_outputs",
        lambda own, rows: cells.append(rows.padding_index.valid_mask) or layers_of(own, rows),
    )
    texts = ["我喜欢音乐", "old " * 2100, *["the yak"] * 9]
    words = [each.data["words"] for each in Pretrain(shards="rows").predict(toy_elmo, texts, FP32)]
    assert words == [["我", "喜欢", "音乐"], *(text.split() for text in texts[1:])]
    assert sum(each.numel() for each in cells) < 2200


def test_the_adaptive_softmax_sums_to_one_and_trains_a_cluster_that_a_batch_lacks(monkeypatch):
    monkeypatch.setattr(elmo, "CLUSTER_CUTOFFS", (4, 9, 50))
    softmax, state = randomised(elmo.AdaptiveSoftmax(ModelConfig(20, 1, 16, 1, 1))), torch.randn(1, 16)
    assert (-softmax(state.expand(20, -1), torch.arange(20))[1]).exp().sum().item() == pytest.approx(1)
    softmax(state, torch.tensor([2]))[0].backward()
    assert all(parameter.grad.isfinite().all() for parameter in softmax.parameters())


def test_unknown_words_differ_and_a_word_changes_with_its_context_above_the_first_layer(toy_elmo):
    def vectors(**options):
        texts = ["The yak hides the zebra.", "Old thunder yak", ""]
        first, second, empty = (each.data for each in Pretrain(shards="rows").predict(toy_elmo, texts, FP32 | options))
        assert (first["words"][1::3], empty["vectors"]) == (["yak", "zebra"], [])
        return np.array([first["vectors"][1], second["vectors"][2], first["vectors"][4]])

    yak, yak_elsewhere, zebra = vectors(layer=0)
    assert np.allclose(yak, yak_elsewhere, atol=1e-5)
    assert not np.allclose(yak, zebra, atol=0.05)
    assert not np.allclose(*vectors()[:2], atol=0.05)


def test_elmo_beats_the_unigram_model_in_both_directions(tmp_path, toy_elmo, streams):
    stage = Evaluate(model="model", shards="rows", **FP32)
    metrics = run_stage(stage, tmp_path, model=toy_elmo, rows=streams["both"]).result.metrics
    assert max(metrics["forward_loss"], metrics["backward_loss"]) < metrics["unigram_loss"] - 0.7
    assert metrics["loss"] == pytest.approx((metrics["forward_loss"] + metrics["backward_loss"]) / 2)


def test_a_tagger_learns_its_mix_of_a_frozen_elmo_and_carries_it(tmp_path, toy_elmo):
    files = {split: write_conll(tmp_path / f"{split}.conll", 20, seed) for seed, split in enumerate(("train", "test"))}
    for path in map(tmp_path.joinpath, files.values()):  # the toy ELMo is quick to tell nouns, but not their moods
        path.write_text(path.read_text().replace("I-bad", "I-good"))
    data = run_stage(Dataset(task="tagging", **files), tmp_path)
    model = finetune(tmp_path / "model", toy_elmo, data, 2, width=16, steps=60, learning_rate=0.02, dropout=0)
    assert model.folder.read("elmo/model.safetensors") == toy_elmo.folder.read("model.safetensors")
    assert np.ptp(weights(model)["backbone.mix.scores"].numpy()) > 0.1
    scores = run_stage(Evaluate(model="model", dataset="data"), tmp_path / "scores", model=model, data=data)
    assert scores.result.metrics["f1"] > 0.95


@torch.no_grad()
def test_the_awd_lstm_reads_on_from_row_to_row_as_torchs_lstms_read_the_whole():
    network, ids = (
        randomised(AwdLstmLanguageModel(ModelConfig(11, 2, 6, 1, 9, memory_length=1, dropout=0.4))).eval(),
        np.arange(11),
    )
    states = network.backbone.token_embedding(torch.arange(10))
    for block, sizes in zip(network.backbone.blocks, [(6, 9), (9, 6)], strict=True):
        copy_lstm(reference := torch.nn.LSTM(*sizes), block)
        states = reference(states)[0]
    logits = states @ network.backbone.token_embedding.weight.T + network.output.bias
    total, memory = 0, None
    for start in (0, 5):
        batch = Batch(
            pack_concatenated(ids[start : start + 5], np.array([5])),
            ids[start + 1 : start + 6],
            {},
            {"reuse_length": 5},
        )
        sums, memory = network(CPU.transfer(batch), memory)
        total += sums["loss"]
    torch.testing.assert_close(total, torch.nn.functional.cross_entropy(logits, torch.arange(1, 11), reduction="sum"))


def test_its_dropouts_hold_for_a_whole_row_and_it_runs_on_the_fused_kernel():
    network = randomised(AwdLstmLanguageModel(ModelConfig(11, 2, 40, 1, 40, dropout=0.4)))
    kept = network.backbone.dropout(torch.ones(3, 7, 40)) > 0
    assert (kept == kept[:, :1]).all()
    assert not (kept == kept[:1]).all()
    with torch.profiler.profile() as profile:
        sums, _ = network(
            CPU.transfer(Batch(pack_concatenated(np.arange(10), np.array([10])), np.arange(1, 11), {}, {}))
        )
        (sums["loss"] + sums["penalty"]).backward()
    calls = {event.key: event.count for event in profile.key_averages()}
    assert calls["aten::mkldnn_rnn_layer"] == calls["aten::mkldnn_rnn_layer_backward"] == 2
    assert (network.backbone.blocks[0].state_weight.grad == 0).float().mean() == pytest.approx(0.5, abs=0.03)


@torch.no_grad()
def test_a_dropped_word_goes_everywhere_and_the_penalties_are_the_papers():
    network, seen = randomised(AwdLstmLanguageModel(ModelConfig(2000, 2, 8, 1, 8, dropout=0.4))), []
    network.backbone.dropout.register_forward_hook(lambda _, inputs, output: seen.append((inputs[0][0], output[0])))
    ids = np.tile(np.arange(2000), 2)
    sums, _ = network(CPU.transfer(Batch(pack_concatenated(ids, np.array([4000])), ids, {}, {})))
    (words, _), (states, dropped) = seen
    is_gone = ~words.any(1)
    assert torch.equal(is_gone[:2000], is_gone[2000:])
    assert is_gone.float().mean() == pytest.approx(0.05, abs=0.015)
    by_hand = 2 * dropped.square().sum() + (states[1:] - states[:-1]).square().sum()
    torch.testing.assert_close(sums["penalty"], by_hand / 8)


def test_tuning_on_another_vocabulary_keeps_known_words_and_starts_new_ones_at_the_mean(tmp_path, toy_lstm):
    texts = [text.replace("music", "cinema").replace("old", "new") for text, _ in reviews(40)]
    rows = shards_of(tmp_path, corpus_of(tmp_path, texts, kind="word"), objective="causal", length=12)
    stage = Pretrain(shards="rows", init="general", steps=0)
    tuned = run_stage(stage, tmp_path / "tuned", workers=GlooWorkers(), rows=rows, general=toy_lstm)
    old, new = (ModelArtifact(each.folder).vocabulary.tokenizer.token_to_id for each in (toy_lstm, tuned))
    before, after = (weights(each)["backbone.words.weight"] for each in (toy_lstm, tuned))
    assert torch.equal(after[new("swamp")], before[old("swamp")])
    assert torch.equal(after[new("cinema")], before.mean(0))


def test_the_slanted_triangle_is_the_papers():
    stage = Finetune(model="model", dataset="data", schedule="slanted", warmup=0.1)
    shares = [step / 20 if step < 20 else 1 - (step - 20) / (20 * (1 / 0.1 - 1)) for step in range(200)]
    assert [stage.get_lr_multiplier(step, 200) for step in range(200)] == pytest.approx(
        [(1 + p * 31) / 32 for p in shares]
    )


@pytest.mark.parametrize("workers", [1, 2])
def test_layers_thaw_from_the_top_and_each_learns_at_its_own_rate(tmp_path, toy_lstm, workers):
    """Every batch is the same and the rate tiny, so Adam moves a weight by just its rate."""
    data = dataset_of(tmp_path, train=reviews(4), test=reviews(2))
    options = {"steps": 6, "batch_size": 4, "unfreezing": 0.5, "layer_decay": 1 / 2.6, "learning_rate": 1e-4}
    options |= {"optimizer": "adamw", "warmup": 0, "decay": 0, "weight_decay": 0, "dropout": 0, "clip": 0}
    start = weights(finetune(tmp_path / "start", toy_lstm, data, **options | {"steps": 0}))
    end = weights(finetune(tmp_path / "end", toy_lstm, data, workers, resources={"zero": workers}, **options))
    names = [
        "classifier.weight",
        *(f"backbone.{name}" for name in ("blocks.1.input_weight", "blocks.0.input_weight", "words.weight")),
    ]
    moved = [(end[name] - start[name]).abs().flatten().quantile(0.9).item() for name in names]
    assert moved == pytest.approx([1e-4 * (6 - depth) / 2.6**depth for depth in range(4)], rel=0.05)


def test_a_forward_and_a_backward_classifier_are_averaged(tmp_path, toy_lstm, streams):
    data = dataset_of(tmp_path, train=reviews(40, 1), test=reviews(10, 2))
    backward = pretrain(tmp_path / "backward", streams["backward"], family="awd-lstm")
    models = {
        "model": finetune(tmp_path / "a", toy_lstm, data, steps=25),
        "other": finetune(tmp_path / "b", backward, data, steps=2),
    }
    chances = {}
    for name, options in {"model": {}, "other": {"model": "other"}, "both": {"average_with": ["other"]}}.items():
        scores = run_stage(
            Evaluate(**{"model": "model", "dataset": "data"} | options), tmp_path / name, data=data, **models
        )
        chances[name] = np.stack(pq.read_table(scores.folder.path)["probabilities"].to_numpy())
    assert chances["model"].argmax(1).tolist() == [0] * 5 + [1] * 5
    np.testing.assert_allclose(chances["both"], (chances["model"] + chances["other"]) / 2, atol=1e-6)


def test_a_character_vocabulary_spells_english_and_chinese_and_elmo_wants_words(tmp_path):
    inputs = corpus_of(tmp_path, ["The old music.", "我喜欢音乐。", "Music, the theme."], validation=0, kind="char")
    vocabulary = Vocabulary.load(inputs["vocab"].folder)
    encoding = vocabulary.tokenizer.encode("The mode 音乐")
    assert (encoding.tokens, vocabulary.decode(encoding.ids[:9])) == (list("▁the▁mode音乐"), "the mode")
    with pytest.raises(UserError, match="use a vocabulary of `kind: word`"):
        shards_of(tmp_path / "rows", inputs, objective="causal", direction="both")


def test_exported_language_models_load_again(tmp_path, toy_elmo, toy_lstm):
    for name, model in {"elmo": toy_elmo, "lstm": toy_lstm}.items():
        assert reloaded(model, tmp_path / name) == model.folder.read("model.safetensors")


def test_the_classifier_starts_from_standard_features(tmp_path, toy_lstm):
    data = dataset_of(tmp_path, train=reviews(128, 1), test=reviews(2, 2))
    task = task_in(finetune(tmp_path / "start", toy_lstm, data, steps=0).folder)
    backbone = network_of(task).backbone.eval()
    features = backbone(CPU.transfer(task.packed(task.lay_out(Examples(data.folder).read("train")))))
    standard = features * backbone.pooler.norm_weight + backbone.pooler.norm_bias
    assert features.mean(0).abs().mean() > 0.1
    assert standard.mean(0).abs().max() < 1e-3
    assert standard.std(0).max().item() == pytest.approx(1, abs=0.02)
