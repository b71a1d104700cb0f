import itertools
from dataclasses import dataclass
from types import SimpleNamespace

import pytest
import torch

from pipeline.errors import UserError
from pipeline.folder import Folder
from stages.model_io.artifact import ModelArtifact
from stages.objectives.shards import Shards
from stages.training import trainer
from stages.training.checkpoints import find_checkpoints
from stages.training.samplers import ShuffledSampler
from tests.harness import Recorder
from tests.training import pretrain, read_history


def test_a_budget_of_tokens_counts_real_ones(tmp_path, toy_masks):
    counts = pretrain(tmp_path, toy_masks, steps=None, tokens=20_000, batch_size=32).result.counts
    assert counts["tokens"] == pytest.approx(20_000, abs=1.5 * counts["tokens"] / counts["steps"])


@dataclass
class SimulatedClock(Recorder):
    """Each update takes `seconds` by the first worker's clock, and three times that by the second's."""

    seconds: float = 1
    failing_step: int = 0

    def __setstate__(self, state):
        self.__dict__ = state
        clock, update, steps = SimpleNamespace(now=0.0), trainer.Engine.update, itertools.count(1)

        def run_timed_update(*arguments):
            if next(steps) == self.failing_step:
                raise InterruptedError
            update(*arguments)
            clock.now += self.seconds * (1 + 2 * torch.distributed.get_rank())

        trainer.Engine.update, trainer.time = run_timed_update, SimpleNamespace(monotonic=lambda: clock.now)


def test_the_schedule_of_a_budget_of_minutes_follows_the_leaders_clock_across_attempts(tmp_path, toy_masks):
    options = {
        "steps": None,
        "minutes": 29 / 60,
        "learning_rate": 0.01,
        "warmup": 0.2,
        "decay": 0.4,
        "checkpoint_steps": 1,
    }
    with pytest.raises(InterruptedError):
        pretrain(tmp_path / "first", toy_masks, 2, reporter=SimulatedClock(failing_step=11), **options)
    model = pretrain(
        tmp_path / "then", toy_masks, 2, reporter=SimulatedClock(seconds=2), after=[tmp_path / "first"], **options
    )
    assert model.result.counts["steps"] == 10 + 10
    history = read_history(find_checkpoints([Folder.at(tmp_path / "then/work")])[-1])
    multipliers = [rate / 0.01 for _, rate in history["train_learning_rate"]]
    assert multipliers[:12] == pytest.approx([0, 0, 3 / 12, 4 / 9, 5 / 8, 6 / 8, 7 / 7, *[1] * 5], abs=1e-4)
    assert multipliers[-5:] == sorted(set(multipliers[-5:]), reverse=True)
    assert multipliers[-1] < 0.3


@pytest.fixture(scope="module")
def logged_run(tmp_path_factory, toy_masks):
    """The model and the metric history of four steps on two workers."""
    directory = tmp_path_factory.mktemp("logged")
    artifact = pretrain(directory, toy_masks, workers=2, micro=3, gpus=0, checkpoint_steps=4)
    return artifact, read_history(find_checkpoints([Folder.at(directory / "work")])[-1])


@pytest.mark.parametrize(
    ("name", "lower_bound", "upper_bound"),
    [
        ("gradient_norm", 0, 1e3),
        ("tokens_per_second", 0, 1e8),
        ("flops_per_second", 0, 1e13),
        ("peak_memory_bytes", 2**26, 2**36),
        ("data_wait_fraction", 0, 1),
    ],
)
def test_each_logged_step_has_the_metric(logged_run, name, lower_bound, upper_bound):
    _, history = logged_run
    values = dict(history[f"train_{name}"])
    assert list(values) == [1, 2, 3, 4]
    assert all(lower_bound < value < upper_bound for value in values.values())


def test_the_logged_rates_count_the_flops_and_real_tokens_of_all_workers(logged_run, toy_masks):
    artifact, history = logged_run
    model = ModelArtifact(artifact.folder).load_language_model()
    source = Shards(toy_masks.folder).split("train")
    batches = [source.batch(ShuffledSampler(source, 7, seed=0).get_rows(step, 0, 7)) for step in range(4)]
    token_rates = [rate for _, rate in history["train_tokens_per_second"]]
    durations = [batch.token_count / rate for batch, rate in zip(batches, token_rates, strict=True)]
    assert sum(durations) == pytest.approx(
        artifact.result.counts["tokens"] / artifact.result.metrics["tokens_per_second"]
    )
    expected = [6 * model.count_macs(batch) / seconds for batch, seconds in zip(batches, durations, strict=True)]
    assert [rate for _, rate in history["train_flops_per_second"]] == pytest.approx(expected, rel=0.01)


def test_the_result_has_the_resolved_values(logged_run):
    artifact, history = logged_run
    assert artifact.result.resolved == {
        "family": "bert",
        "layers": 2,
        "width": 20,
        "inner": 27,
        "heads": 2,
        "optimizer": "muon",
        "learning_rate": max(rate for _, rate in history["train_learning_rate"]),
        "batch_size": 7,
        "steps": 4,
        "workers": 2,
        "device": "cpu",
        "precision": "fp32",
        "attention": "sdpa",
        "compile": False,
        "micro_batch_size": 2,  # 7 rows in two passes on each worker
    }


class OutOfMemoryReporter(Recorder):
    def progress(self, label, done, total):
        raise torch.OutOfMemoryError


def test_running_out_of_memory_names_the_options_to_change(tmp_path, toy_masks):
    message = r"out of memory at a `micro_batch_size` of 7.*`resources.micro_batch_size: 3`.*activation_checkpointing"
    with pytest.raises(UserError, match=message):
        pretrain(tmp_path, toy_masks, reporter=OutOfMemoryReporter())


def test_dropout_is_on_again_after_a_validation(tmp_path, toy_masks):
    actual = pretrain(tmp_path / "validated", toy_masks, dropout=0.3, validation_steps=1)
    expected = pretrain(tmp_path / "plain", toy_masks, dropout=0.3)
    assert actual.folder.read("model.safetensors") == expected.folder.read("model.safetensors")
