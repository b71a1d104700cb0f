"""The stage on real DeepSpeed over gloo."""

from dataclasses import replace

import pytest
import torch
import transformers

from pipeline.errors import UserError
from pipeline.folder import Folder
from pipeline.stage import Inspection
from stages.model_io.artifact import ModelArtifact
from stages.models.devices import CPU
from stages.objectives.shards import Shards, ShardSplit
from stages.pretrain import Pretrain
from stages.training.checkpoints import Checkpoint, find_checkpoints
from stages.training.samplers import ShuffledSampler
from tests.gloo import GlooWorkers
from tests.harness import Recorder, run_stage
from tests.reference import bert_losses, load_whole
from tests.toy import VERBS, corpus_of, reviews, shards_of, stored_rows
from tests.training import (
    SMALL,
    DiesAt,
    assert_same_model,
    pretrain,
    read_checkpoint_tensors,
    read_history,
    resume_on_changing_workers,
    weights,
)


@pytest.fixture(scope="module")
def plain_adamw(tmp_path_factory, toy_masks):
    """Four steps of `transformers`' BERT in plain PyTorch, from the same start on the same rows."""
    start = pretrain(tmp_path_factory.mktemp("start"), toy_masks, learning_rate=1e-30)
    model = load_whole(transformers.BertForPreTraining, start)
    groups = [
        {"params": [p for p in model.parameters() if p.ndim == rank], "weight_decay": decay}
        for rank, decay in ((1, 0.0), (2, 0.1))
    ]
    optimizer, order = torch.optim.AdamW(groups, betas=(0.9, 0.98), eps=1e-6), Shards(toy_masks.folder).split("train")
    losses = []
    gradient_norms = []
    for step, share in enumerate([1, 1, 2 / 3, 1 / 3]):
        masked, pair = bert_losses(model, ShuffledSampler(order, 7, seed=0).get_rows(step, 0, 7))
        (masked + pair).backward()
        gradient_norms.append(torch.nn.utils.clip_grad_norm_(model.parameters(), 0.3).item())
        assert gradient_norms[-1] > 0.3
        for group in optimizer.param_groups:
            group["lr"] = 0.003 * share
        optimizer.step()
        optimizer.zero_grad()
        losses.append(masked.item())
    return {name: parameter.detach() for name, parameter in model.named_parameters()}, losses, gradient_norms


@pytest.mark.parametrize(("workers", "zero", "micro"), [(1, 0, None), (2, 0, 2), (2, 1, 2), (2, 2, 2), (2, 3, 2)])
def test_every_zero_stage_gives_the_update_of_plain_pytorch(tmp_path, toy_masks, plain_adamw, workers, zero, micro):
    options = {
        "optimizer": "adamw",
        "learning_rate": 0.003,
        "weight_decay": 0.1,
        "clip": 0.3,
        "checkpoint_steps": 4,
        "decay": 1,
    }
    trained = pretrain(tmp_path, toy_masks, workers, zero, micro, **options)
    expected, losses, gradient_norms = plain_adamw
    torch.testing.assert_close(weights(trained), expected, rtol=0, atol=3e-5)
    history = read_history(Checkpoint.for_step(Folder.at(tmp_path / "work"), 4))
    assert [loss for _, loss in history["train_loss"]] == pytest.approx(losses, abs=1e-5)
    assert [norm for _, norm in history["train_gradient_norm"]] == pytest.approx(gradient_norms, rel=1e-4)


@pytest.fixture(scope="module")
def on_one_worker(tmp_path_factory, toy_masks):
    return pretrain(tmp_path_factory.mktemp("one"), toy_masks)


@pytest.mark.parametrize(("workers", "zero", "micro"), [(2, 0, 3), (2, 1, None), (3, 2, 1), (2, 3, 3), (1, 2, 2)])
def test_muon_gives_one_update_on_any_workers(tmp_path, toy_masks, on_one_worker, workers, zero, micro):
    trained = pretrain(tmp_path, toy_masks, workers, zero, micro)
    assert_same_model(trained, on_one_worker)
    assert trained.result.counts == on_one_worker.result.counts


@pytest.mark.parametrize("zero", [1, 2, 3])
def test_offload_recomputation_and_deepspeed_settings_leave_the_update_alone(tmp_path, toy_masks, on_one_worker, zero):
    settings = {
        "zero_optimization": {"reduce_bucket_size": 1000, "sub_group_size": 2000, "round_robin_gradients": True}
    }
    resources = {"offload": True, "activation_checkpointing": True, "deepspeed": settings}
    assert_same_model(pretrain(tmp_path, toy_masks, 2, zero, 2, resources=resources), on_one_worker)


def test_zero_keeps_gradients_apart_when_the_workers_have_different_batch_shapes(tmp_path, toy_masks):
    options = {"steps": 1, "batch_size": 3, "width": 256, "inner": 256, "precision": "bf16", "checkpoint_steps": 1}
    lengths = [
        len(row) for row in ShuffledSampler(Shards(toy_masks.folder).split("train"), 3, 0).get_rows(0, 0, 3)["tokens"]
    ]
    assert lengths[2] < sum(lengths[:2])
    gradients = []
    for zero in (0, 2):
        pretrain(tmp_path / str(zero), toy_masks, 2, zero, optimizer="adamw", **options)
        moments = read_checkpoint_tensors(find_checkpoints([Folder.at(tmp_path / f"{zero}/work")])[0])
        gradients.append(torch.cat([moments[name].flatten() for name in sorted(moments) if name.endswith("mean")]))
    assert torch.dist(*gradients) < 0.05 * gradients[0].norm()


def test_recomputation_repeats_the_same_dropout(tmp_path, toy_orders):
    plain, recomputed = (
        pretrain(
            tmp_path / str(on), toy_orders, family="xlnet", dropout=0.2, resources={"activation_checkpointing": on}
        )
        for on in (False, True)
    )
    assert_same_model(plain, recomputed)


def test_deepspeed_settings_that_are_wrong_or_would_change_the_result_are_refused(tmp_path, toy_masks):
    with pytest.raises(ValueError, match="cannot set `bf16`; use `precision`"):
        Pretrain(shards="masks", resources={"deepspeed": {"bf16": {"enabled": True}}})
    with pytest.raises(UserError, match="overlap_com"):
        pretrain(tmp_path, toy_masks, resources={"deepspeed": {"zero_optimization": {"overlap_com": True}}})


class AskedToStop(Recorder):
    """Only the second worker hears of it, after its second step."""

    def should_save(self):
        self.logged.append("asked")
        return torch.distributed.get_rank() == 1 and self.logged.count("asked") == 2

    def saved(self):
        raise InterruptedError


def test_one_worker_hearing_of_a_stop_makes_all_save_that_step(tmp_path, toy_masks):
    with pytest.raises(InterruptedError):
        pretrain(tmp_path, toy_masks, 2, 2, reporter=AskedToStop())
    assert [checkpoint.step for checkpoint in find_checkpoints([Folder.at(tmp_path / "work")])] == [2]


def test_checkpoints_go_by_the_clock_too(tmp_path, toy_masks):
    pretrain(tmp_path, toy_masks, 2, checkpoint_minutes=1e-9, checkpoints_kept=3)
    assert [checkpoint.step for checkpoint in find_checkpoints([Folder.at(tmp_path / "work")])] == [2, 3, 4]


def test_the_last_checkpoints_and_the_best_are_kept(tmp_path):
    shards = shards_of(tmp_path, corpus_of(tmp_path, [text for text, _ in reviews(5)]), objective="causal")
    options = {"family": "gpt", "steps": 60, "validation_steps": 4, "checkpoint_steps": 10, "learning_rate": 0.02}
    overfitted = pretrain(tmp_path / "model", shards, **options)
    best, *last = find_checkpoints([Folder.at(tmp_path / "model/work")])
    losses = dict(read_history(last[-1])["validation_loss"])
    assert [checkpoint.step for checkpoint in last] == [50, 60]
    assert best.step == min(losses, key=losses.get)
    kept = ModelArtifact(overfitted.folder / "best").load_language_model()
    torch.testing.assert_close(dict(kept.state_dict()), best.load(kept).weights)


def test_fewer_rows_than_workers_finish_with_the_same_model(tmp_path):
    shards = shards_of(tmp_path, corpus_of(tmp_path, [text for text, _ in reviews(4)]), nsp=False, length=200)
    assert shards.result.counts["train"] < 3
    alone = pretrain(tmp_path / "one", shards, batch_size=2)
    assert_same_model(pretrain(tmp_path / "three", shards, workers=3, zero=3, batch_size=2), alone)


def test_a_run_killed_twice_ends_bit_for_bit_as_an_unbroken_one(tmp_path, toy_masks):
    options = {"steps": 12, "batch_size": 150, "dropout": 0.1, "checkpoint_steps": 3, "precision": "bf16"}
    assert toy_masks.result.counts["train"] < 9 * 150, "the second death must come after the first epoch"
    attempts = [tmp_path / "first", tmp_path / "second"]
    for attempt, step in zip(attempts, (5, 11), strict=True):
        with pytest.raises(InterruptedError):
            pretrain(attempt, toy_masks, reporter=DiesAt(step=step), after=attempts, **options)
    Checkpoint.for_step(Folder.at(attempts[1] / "work"), 12).directory.write(
        "state.safetensors.1f.partial", b"cut short"
    )
    resumed = pretrain(tmp_path / "third", toy_masks, after=attempts, **options)
    unbroken = pretrain(tmp_path / "unbroken", toy_masks, **options)
    assert resumed.result.notes == ["Resumed from the checkpoint of step 9."]
    assert resumed.result.counts == unbroken.result.counts
    assert resumed.folder.read("model.safetensors") == unbroken.folder.read("model.safetensors")


def test_a_run_resumes_on_other_workers_and_zero_stages(tmp_path, toy_masks, on_one_worker):
    assert_same_model(resume_on_changing_workers(tmp_path, toy_masks), on_one_worker)


def test_a_diverged_run_stops_and_keeps_its_last_good_checkpoint(tmp_path, toy_masks):
    with pytest.raises(UserError, match=r"diverged.*learning_rate.*checkpoint of step \d+ is kept"):
        pretrain(tmp_path, toy_masks, learning_rate=1e4, weight_decay=1, steps=40, checkpoint_steps=1)
    kept = read_checkpoint_tensors(find_checkpoints([Folder.at(tmp_path / "work")])[-1])
    assert all(tensor.isfinite().all() for tensor in kept.values())


def test_a_model_saved_from_zero_3_is_the_same_model_in_transformers(tmp_path, toy_masks):
    trained = pretrain(tmp_path, toy_masks, workers=2, zero=3)
    rows = stored_rows(toy_masks).slice(0, 5)
    batch = Shards(toy_masks.folder).objective.batch(rows)
    sums, _ = ModelArtifact(trained.folder).load_language_model()(CPU.transfer(batch))
    theirs, _ = bert_losses(load_whole(transformers.AutoModelForPreTraining, trained), rows)
    torch.testing.assert_close(sums["loss"] / batch.counts["loss"], theirs)


def test_embeddings_start_from_the_text_unless_the_model_is_to_stay_untrained(tmp_path, toy_masks):
    vocabulary = Shards(toy_masks.folder).objective.vocabulary.tokenizer
    verbs = [vocabulary.encode(verb, add_special_tokens=False).ids[0] for verb in VERBS]

    def likeness(folder, **options):
        start = pretrain(folder, toy_masks, family="modernbert", learning_rate=1e-30, **options)
        vectors = weights(start)["model.embeddings.tok_embeddings.weight"][verbs, 1:]
        return torch.corrcoef(vectors)[~torch.eye(len(verbs), dtype=bool)].mean()

    assert likeness(tmp_path / "counted") > 0.5
    assert abs(likeness(tmp_path / "untrained", steps=0)) < 0.2


def test_masks_are_filled_as_transformers_fills_them(toy_bert):
    text = "The sunshine follows [MASK] old music."
    (ours,) = Pretrain(shards="masks").predict(toy_bert, [text], {"top": 3, "precision": "fp32"})
    theirs = transformers.pipeline("fill-mask", toy_bert.folder.path, top_k=3)(text)
    assert [guess["probability"] for guess in ours.data["masks"][0]] == pytest.approx(
        [guess["score"] for guess in theirs], abs=1e-5
    )
    with pytest.raises(UserError, match=r"no \[MASK\]"):
        list(Pretrain(shards="masks").predict(toy_bert, ["Nothing to fill."], {}))


def test_inspect_shows_the_batch_of_a_step(toy_bert, toy_masks):
    stage = Pretrain(shards="masks", batch_size=16)
    *_, shown = stage.inspect(Inspection(toy_bert, {"masks": toy_masks}, seed=0, rows=1, step=3))
    (row,) = ShuffledSampler(Shards(toy_masks.folder).split("train"), 16, seed=0).get_rows(2, 0, 1).to_pylist()
    token = Shards(toy_masks.folder).objective.vocabulary.token
    assert [word.rpartition("=")[2] for word in shown.plain.splitlines()[-1].split()] == list(map(token, row["tokens"]))


@pytest.mark.parametrize(("size", "expected"), [("tiny", 64), ("base", 32_768 // 48)])
def test_the_default_batch_size_depends_on_the_model_size(tmp_path, toy_masks, size, expected):
    stage = Pretrain(shards="rows", size=size, layers=1, inner=8, steps=0, validation_rows=2)
    assert run_stage(stage, tmp_path, workers=GlooWorkers(), rows=toy_masks).result.resolved["batch_size"] == expected


class RowRecordingPretrain(Pretrain):
    """Its result's `resolved` has the `rows` of its training batches."""

    def _train(self, *arguments):
        trained_rows = []
        build_batch = ShardSplit.batch

        def record_batch(split, rows):
            if split.name == "train":
                trained_rows.extend(rows.to_pylist())
            return build_batch(split, rows)

        ShardSplit.batch = record_batch
        return replace(super()._train(*arguments), resolved={"rows": trained_rows})


@pytest.mark.parametrize(("family", "draw_column"), [("bert", "targets"), ("xlnet", "order")])
def test_init_on_the_same_shards_sees_other_rows_and_draws(tmp_path, toy_masks, toy_orders, family, draw_column):
    shards = toy_masks if family == "bert" else toy_orders
    options = {"shards": "rows", "steps": 3, "batch_size": 6, "precision": "fp32", "resources": {"compile": False}}
    parent_stage = RowRecordingPretrain(family=family, **SMALL | options)
    parent = run_stage(parent_stage, tmp_path / "parent", workers=GlooWorkers(), rows=shards)
    child_stage = RowRecordingPretrain(init="parent", **options)
    child = run_stage(child_stage, tmp_path / "child", workers=GlooWorkers(), rows=shards, parent=parent)
    assert bool(ModelArtifact(child.folder).config.memory_length) == (family == "xlnet")

    parent_draws, child_draws = (
        {row["row"]: row[draw_column] for row in model.result.resolved["rows"]} for model in (parent, child)
    )
    assert len(parent_draws) == len(child_draws) == 3 * 6
    assert parent_draws.keys().isdisjoint(child_draws)
    streams = range(len(Shards(shards.folder).split("train").streams))
    first_draws = {
        row["row"]: row[draw_column] for index in streams for row in stored_rows(shards, stream=index).to_pylist()
    }
    assert all(draw == first_draws[row_id] for row_id, draw in parent_draws.items())
    assert all(draw != first_draws[row_id] for row_id, draw in child_draws.items())
