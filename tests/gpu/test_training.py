"""Whole runs on a GPU against the same on the CPU."""

import shutil
from dataclasses import dataclass, field

import pytest
import torch

from pipeline.errors import UserError
from pipeline.gpu_probe import probe_c_compiler, probe_cuda
from stages.dataset import Dataset
from stages.vocab import Vocab
from tests.harness import Recorder, run_stage
from tests.toy import corpus_of, reviews, shards_of, translations, write_parallel
from tests.training import assert_same_model, pretrain

OBJECTIVES = {
    "bert": {},
    "modernbert": {"nsp": False},
    "xlnet": {"objective": "plm", "bi_data": True},
    "transformer-xl": {"objective": "causal"},
    "gpt": {"objective": "causal"},
    "awd-lstm": {"objective": "causal"},
    "elmo": {"objective": "causal", "direction": "both"},
    "transformer": {"objective": "parallel"},
}
ATTENTION_BACKENDS = {
    **dict.fromkeys(["bert", "modernbert", "gpt"], "varlen"),
    **dict.fromkeys(["xlnet", "transformer-xl"], "math"),
    "transformer": "sdpa",
}


def build_shards(family, directory):
    inputs = corpus_of(directory, [text for text, _ in reviews(200)], kind="word")
    if family == "transformer":
        pairs = run_stage(
            Dataset(task="translation", train=write_parallel(directory / "t", translations(200))), directory / "p"
        )
        inputs = {
            "corpus": pairs,
            "vocab": run_stage(Vocab(corpus="corpus", kind="bpe", size=300), directory / "v", corpus=pairs),
        }
    return shards_of(directory / "rows", inputs, length=96, **OBJECTIVES[family])


@pytest.mark.parametrize("family", OBJECTIVES)
def test_family_trains_as_on_the_cpu(tmp_path, family):
    shards = build_shards(family, tmp_path)
    options = {"family": family, "width": 64, "inner": 96, "steps": 6}
    expected = pretrain(tmp_path / "cpu", shards, gpus=0, **options)
    assert_same_model(pretrain(tmp_path / "fp32", shards, **options), expected)

    is_compiled = family in ("modernbert", "xlnet")  # one of each kind of block; compiling takes most of a minute
    actual = pretrain(
        tmp_path / "bf16", shards, precision="auto", resources={"compile": is_compiled or None}, **options
    )
    assert actual.result.metrics["loss"] == pytest.approx(expected.result.metrics["loss"], rel=0.01)
    resolved = actual.result.resolved
    assert (resolved["precision"], resolved["compile"]) == ("bf16", is_compiled)
    assert resolved.get("attention") == ATTENTION_BACKENDS.get(family)


@pytest.mark.parametrize(("zero", "offload"), [(1, False), (2, True), (3, False), (3, True)])
def test_zero_and_offloading_match_the_baseline(tmp_path, zero, offload):
    shards = build_shards("bert", tmp_path)
    sharded = pretrain(tmp_path / "zero", shards, zero=zero, resources={"offload": offload})
    assert_same_model(sharded, pretrain(tmp_path / "plain", shards))


@dataclass
class DtypeChecker(Recorder):
    """Checks the output dtype of the linear layers, in the worker, from the second step on."""

    dtypes: set = field(default_factory=set)

    def progress(self, label, done, total):
        if done == 1:
            torch.nn.modules.module.register_module_forward_hook(self.record_dtype)
        elif done == total:
            assert self.dtypes == {torch.bfloat16}

    def record_dtype(self, module, inputs, output):
        if type(module) is torch.nn.Linear:
            self.dtypes.add(output.dtype)


@pytest.mark.parametrize("zero", [0, 2, 3])
def test_default_precision_runs_linear_layers_in_bf16(tmp_path, zero):
    actual = pretrain(
        tmp_path, build_shards("bert", tmp_path), zero=zero, micro=4, precision="auto", reporter=DtypeChecker()
    )
    assert actual.result.resolved["precision"] == "bf16"


@dataclass
class SynchronizationChecker(Recorder):
    def progress(self, label, done, total):
        torch.cuda.set_sync_debug_mode("error" if 2 <= done < total else "default")


@pytest.mark.parametrize("family", [family for family in OBJECTIVES if family != "elmo"])
def test_step_has_no_host_synchronization(tmp_path, family):
    options = {"family": family, "width": 64, "precision": "bf16", "steps": 5, "log_steps": 10}
    trained = pretrain(tmp_path, build_shards(family, tmp_path), micro=4, reporter=SynchronizationChecker(), **options)
    assert trained.result.counts["steps"] == 5


@pytest.mark.parametrize("optimizer", ["adamw", "muon"])
def test_cuda_graphs_match_the_baseline(tmp_path, optimizer):
    shards = build_shards("bert", tmp_path)
    options = {"optimizer": optimizer, "steps": 8, "validation_steps": 4}
    actual = pretrain(tmp_path / "graphs", shards, resources={"cuda_graphs": True}, **options)
    assert actual.result.resolved["cuda_graphs"]
    assert_same_model(actual, pretrain(tmp_path / "plain", shards, **options))


def test_run_with_cuda_graphs_and_dropout_resumes_bit_for_bit(tmp_path):
    shards = build_shards("bert", tmp_path)
    options = {"width": 64, "precision": "bf16", "dropout": 0.1, "steps": 12, "checkpoint_steps": 6}
    options["resources"] = {"cuda_graphs": True}
    uninterrupted = pretrain(tmp_path / "uninterrupted", shards, checkpoints_kept=3, **options)
    shutil.rmtree(tmp_path / "uninterrupted/work/checkpoints/step-000000012")
    resumed = pretrain(tmp_path / "resumed", shards, after=[tmp_path / "uninterrupted"], **options)
    assert resumed.result.resolved["cuda_graphs"]
    assert "Resumed from the checkpoint of step 6." in resumed.result.notes
    assert resumed.folder.read("model.safetensors") == uninterrupted.folder.read("model.safetensors")


def test_out_of_memory_names_the_option(tmp_path):
    @dataclass
    class OversizedAllocation(Recorder):
        def progress(self, label, done, total):
            torch.empty(2**42, device="cuda")

    with pytest.raises(UserError, match=r"out of memory.*`resources\.micro_batch_size: 3`"):
        pretrain(tmp_path, build_shards("bert", tmp_path), reporter=OversizedAllocation())


def test_preflight_probes_pass():
    assert probe_cuda() is None
    assert probe_c_compiler() is None
