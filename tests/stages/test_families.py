"""XLNet, Transformer-XL and GPT through the stages."""

import math
import random

import pyarrow as pa
import pytest
import torch
import transformers

from pipeline.errors import UserError
from pipeline.folder import Folder
from stages.evaluate import Evaluate
from stages.finetune import Finetune
from stages.model_io.artifact import ModelArtifact
from stages.models import attention, gpt, relative_attention
from stages.models.devices import CPU
from stages.objectives.shards import Shards
from stages.pretrain import Pretrain
from stages.tasks.generation import choose
from stages.tasks.task import Setup, Task
from stages.training.checkpoints import Checkpoint
from stages.training.samplers import ContiguousStreamSampler
from tests.gloo import GlooWorkers
from tests.harness import run_stage
from tests.reference import load_whole, xlnet_inputs
from tests.toy import corpus_of, dataset_of, reviews, shards_of, stored_rows
from tests.training import (
    DiesAt,
    assert_resumes_bit_for_bit,
    assert_same_model,
    pretrain,
    read_history,
    resume_on_changing_workers,
)

FAMILIES = ["xlnet", "transformer-xl", "gpt"]
LEARNING = {"width": 32, "inner": 64, "batch_size": 16, "steps": 100, "log_steps": 50}


@pytest.fixture(scope="module")
def shards(toy_orders, toy_stream):
    return {"xlnet": toy_orders, "transformer-xl": toy_stream, "gpt": toy_stream}


@pytest.fixture(scope="module")
def models(tmp_path_factory, shards):
    return {name: pretrain(tmp_path_factory.mktemp(name), shards[name], family=name, **LEARNING) for name in FAMILIES}


def held_out(folder, model, shards, **options):
    stage = Evaluate(model="model", shards="rows", precision="fp32", **options)
    return run_stage(stage, folder, model=model, rows=shards).result


@pytest.mark.parametrize("family", FAMILIES)
def test_each_learns_and_scores_held_out_text_as_transformers_does(tmp_path, models, shards, family):
    scores = held_out(tmp_path, models[family], shards[family], memory=0)
    twin, rows = (
        load_whole(transformers.AutoModelForCausalLM, models[family]),
        stored_rows(shards[family], "validation"),
    )
    with torch.no_grad():
        if family == "xlnet":
            inputs, labels = xlnet_inputs(rows, reuse=16)
            logits, labels = twin(**inputs).logits.flatten(0, 1), labels.flatten()
        else:
            each = [torch.tensor(tokens) for tokens in rows["tokens"].to_pylist()]
            logits = torch.cat([twin(tokens[None, :-1]).logits[0] for tokens in each])
            labels = torch.cat([tokens[1:] for tokens in each])
    loss = torch.nn.functional.cross_entropy(logits, labels).item()
    assert scores.counts == {"rows": len(rows), "validation_rows": len(rows), "targets": len(labels)}
    assert scores.metrics["perplexity"] == pytest.approx(math.exp(loss), rel=1e-4)
    assert loss < scores.metrics["unigram_loss"] - 0.3
    if family != "gpt":
        assert held_out(tmp_path, models[family], shards[family], memory=100).metrics["loss"] != scores.metrics["loss"]


@pytest.mark.parametrize("family", FAMILIES)
def test_each_fine_tunes_and_classifies_as_transformers_does(tmp_path, models, family):
    data = dataset_of(tmp_path, train=reviews(160, 1), validation=reviews(40, 2))
    stage = Finetune(
        model="model",
        dataset="data",
        precision="fp32",
        epochs=10,
        dropout=0,
        batch_size=16,
        learning_rate=0.01,
        length=40,
    )
    tuned = run_stage(stage, tmp_path / "tuned", workers=GlooWorkers(), model=models[family], data=data)
    assert tuned.result.metrics["accuracy"] >= 0.9

    texts = [text for text, _ in reviews(4, 3)] + ["Music."]
    tokenizer = transformers.AutoTokenizer.from_pretrained(tuned.folder.path)
    twin = load_whole(transformers.AutoModelForSequenceClassification, tuned)
    if family == "transformer-xl":  # `transformers` can mask the padding of a one-way XLNet only one row at a time
        logits = torch.cat(
            [twin(tokenizer(text, truncation=True, return_tensors="pt").input_ids).logits for text in texts]
        )
    else:
        logits = twin(**tokenizer(texts, padding=True, truncation=True, return_tensors="pt")).logits
    ours = [list(one.data["probabilities"].values()) for one in stage.predict(tuned, texts, {"precision": "fp32"})]
    torch.testing.assert_close(torch.tensor(ours), logits.softmax(1))


@pytest.mark.parametrize("family", ["xlnet", "transformer-xl"])
def test_memory_follows_its_lane_through_accumulation_checkpoints_and_other_workers(tmp_path, shards, family):
    options = {"family": family, "memory": 40}
    unbroken = pretrain(tmp_path / "unbroken", shards[family], **options)
    assert_same_model(resume_on_changing_workers(tmp_path, shards[family], **options), unbroken)


@pytest.mark.parametrize("family", ["xlnet", "transformer-xl"])
@torch.no_grad()
def test_training_carries_each_lanes_memory_as_a_plain_loop_does(tmp_path, shards, family):
    options = {"family": family, "memory": 40, "learning_rate": 1e-12, "checkpoint_steps": 4}
    network = ModelArtifact(pretrain(tmp_path, shards[family], micro=2, **options).folder).load_language_model()
    source, memory, losses = Shards(shards[family].folder).split("train"), None, []
    for step in range(4):
        batch = source.batch(ContiguousStreamSampler(source, 7, seed=0).get_rows(step, 0, 7))
        sums, memory = network(CPU.transfer(batch), memory)
        losses.append(sums["loss"].item() / batch.counts["loss"])
    checkpoint = Checkpoint.for_step(Folder.at(tmp_path / "work"), 4)
    assert [loss for _, loss in read_history(checkpoint)["train_loss"]] == pytest.approx(losses, abs=1e-5)
    torch.testing.assert_close(checkpoint.load_memory(0, 7), memory)


def test_memory_saved_in_bf16_resumes_on_a_machine_without_it(tmp_path, toy_orders):
    with pytest.raises(InterruptedError):
        pretrain(tmp_path, toy_orders, reporter=DiesAt(step=3), family="xlnet", precision="bf16", checkpoint_steps=2)
    resumed = pretrain(tmp_path / "resumed", toy_orders, after=[tmp_path], family="xlnet")
    assert resumed.result.notes == ["Resumed from the checkpoint of step 2."]


def test_xlnet_resumes_bit_for_bit_with_dropout_and_memory(tmp_path, toy_orders):
    assert_resumes_bit_for_bit(tmp_path, toy_orders, family="xlnet")


class Leaking(Pretrain):
    def _train(self, *arguments):
        build_metadata = relative_attention.RelativeBackbone._build_metadata

        def build_unmasked_metadata(backbone, queries, sequences, ranks, *rest):
            return build_metadata(backbone, queries, sequences, torch.full_like(ranks, -1), *rest)

        relative_attention.RelativeBackbone._build_metadata = build_unmasked_metadata
        gpt.Gpt.get_window = lambda *_: attention.FULL_WINDOW
        return super()._train(*arguments)


@pytest.fixture(scope="module")
def noise(tmp_path_factory):
    chance = random.Random(0)
    documents = [" ".join(chance.choices("abcd", k=6000)) for _ in range(20)]
    return corpus_of(tmp_path_factory.mktemp("noise"), documents, kind="word")


@pytest.mark.parametrize("family", FAMILIES)
def test_on_random_tokens_the_loss_stays_at_the_entropy_unless_the_mask_leaks(tmp_path, noise, family):
    rows = shards_of(tmp_path, noise, objective="plm" if family == "xlnet" else "causal", length=16)
    options = {"shards": "rows", "family": family, "width": 32, "heads": 4, "inner": 32, "batch_size": 32, "steps": 150}
    options |= {"precision": "fp32", "learning_rate": 0.01, "memory": 0 if family == "gpt" else 4}
    sound, leaking = (
        run_stage(kind(**options), tmp_path / kind.__name__, workers=GlooWorkers(), rows=rows).result.metrics["loss"]
        for kind in (Pretrain, Leaking)
    )
    assert sound == pytest.approx(math.log(4), abs=0.01)
    assert leaking < math.log(4) - 0.05


def predictions(model, family, texts, **options):
    stage = Pretrain(shards="rows", family=family)
    return [one.data for one in stage.predict(model, texts, {"precision": "fp32"} | options)]


def test_xlnet_fills_a_blank_as_transformers_does_with_its_token_hidden(models):
    (ours,) = predictions(models["xlnet"], "xlnet", ["The music follows [MASK] garden."], top=3)
    tokenizer = transformers.AutoTokenizer.from_pretrained(models["xlnet"].folder.path)
    ids = tokenizer("The music follows [MASK] garden.", add_special_tokens=False, return_tensors="pt").input_ids
    blank = (ids == tokenizer.mask_token_id).float()[:, None]
    twin = load_whole(transformers.XLNetLMHeadModel, models["xlnet"])
    logits = twin(
        ids.masked_fill(blank[0].bool(), 9), perm_mask=blank.expand(-1, ids.shape[1], -1), target_mapping=blank
    )
    expected = logits.logits[0, 0].softmax(0).topk(3).values.tolist()
    assert [guess["probability"] for guess in ours["masks"][0]] == pytest.approx(expected, abs=1e-5)


@pytest.mark.parametrize("family", ["transformer-xl", "gpt"])
def test_greedy_generation_equals_that_of_uncached_reference_passes(models, family):
    tokenizer = transformers.AutoTokenizer.from_pretrained(models[family].folder.path)
    twin, ids = load_whole(transformers.AutoModelForCausalLM, models[family]), tokenizer("The music").input_ids
    for _ in range(12):
        ids.append(int(twin(torch.tensor([ids])).logits[0, -1].argmax()))
    (ours,) = predictions(models[family], family, ["The music"], max_tokens=12)
    assert ours["text"] == ModelArtifact(models[family].folder).vocabulary.decode(ids[1:])


@pytest.mark.parametrize(
    ("family", "options"),
    [("gpt", {"max_tokens": 9}), ("gpt", {"temperature": 2}), ("transformer-xl", {"temperature": 2}), ("xlnet", {})],
)
def test_a_text_is_answered_among_others_as_it_is_alone(models, family, options):
    words = ["The", "music", "hides", "old", "swamp."] * 20
    if family == "xlnet":
        texts = [" ".join([*words[:count], "[MASK]", *["old [MASK]"] * (count % 2)]) for count in (3, 0, 5, 2, 1)]
    else:  # also near the end of the context, and beyond it
        texts = [" ".join(words[:count]) for count in (5, 0, 2, 1, 8, 9, 13, 17, 99)]

    def answers(texts):
        found = predictions(models[family], family, texts, precision="fp32", **options)
        return [
            each.get("generated", [[guess["token"] for guess in blank] for blank in each.get("masks", [])])
            for each in found
        ]

    together = answers(texts)
    assert together == [answers([text])[0] for text in texts]
    assert len(set(map(str, together))) > 1


def test_sampling_follows_its_seed_and_goes_on_past_the_trained_length(models):
    texts = [predictions(models["gpt"], "gpt", ["The"], temperature=1, seed=seed)[0]["text"] for seed in (1, 1, 2)]
    assert texts[0] == texts[1] != texts[2]
    (long,) = predictions(models["gpt"], "gpt", ["The music hides old swamp. " * 200 + "The"], max_tokens=30)
    assert len(long["generated"].split()) > 3
    with pytest.raises(UserError, match=r"--with top: .* max_tokens"):
        predictions(models["gpt"], "gpt", ["The"], top=3)


def test_top_p_draws_from_the_fewest_tokens_that_reach_it():
    logits, generator = torch.tensor([0.15, 0.5, 0.05, 0.3]).log(), torch.Generator().manual_seed(0)
    drawn = [choose(logits, 1.0, 0.7, generator) for _ in range(2000)]
    assert set(drawn) == {1, 3}
    assert drawn.count(1) / 2000 == pytest.approx(0.5 / 0.8, abs=0.04)


def test_a_backward_model_writes_before_its_prompt_and_reads_every_text_backwards(tmp_path, toy_stream):
    inputs = corpus_of(tmp_path, [text for text, _ in reviews(300)], kind="bpe", size=400)
    rows = shards_of(tmp_path, inputs, objective="causal", length=24, direction="backward")
    model = pretrain(tmp_path / "model", rows, family="gpt", **LEARNING)
    (written,) = predictions(model, "gpt", ["music."], max_tokens=1)
    assert written["text"] == " old music."

    saved, texts = ModelArtifact(model.folder), ["The old music.", "The swamp"]
    task = Task(saved, [], 24, Setup("causal"))
    packed = task.packed(task.lay_out(pa.table({"text": texts})))
    expected = [[saved.vocabulary.eod, *saved.vocabulary.tokenizer.encode(text).ids[::-1]] for text in texts]
    assert packed.input_ids.tolist() == expected[0] + expected[1]
    with pytest.raises(UserError, match="opposite directions"):
        held_out(tmp_path / "scores", model, shards_of(tmp_path / "forward", inputs, objective="causal"))
