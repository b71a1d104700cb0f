"""What each stage makes of one fixed corpus. If a figure here must change, raise that stage's `version` with it:
otherwise users' stored artifacts would pass for fresh."""

import hashlib
import json

import pyarrow.parquet as pq
import pytest

from stages.evaluate import Evaluate
from stages.finetune import Finetune
from stages.pretrain import Pretrain
from stages.shard import Shard
from tests.gloo import GlooWorkers
from tests.harness import run_stage
from tests.toy import dataset_of, reviews, shards_of


@pytest.mark.parametrize(
    ("options", "digest"),
    [
        ({}, "b6149cbeb7f5"),
        ({"nsp": False, "whole_words": True, "mask_rate": 0.15}, "d4684bdafe57"),
        ({"objective": "plm", "bi_data": True}, "d7df1057a8ca"),
        ({"objective": "causal"}, "e49e47409eb0"),
    ],
)
def test_shard(tmp_path, toy_corpus, options, digest):
    shards = shards_of(tmp_path, toy_corpus, **options)
    rows = [pq.read_table(f"{shards.folder}/{split}").to_pylist() for split in ("train", "validation")]
    assert (Shard.version, hashlib.sha256(json.dumps(rows).encode()).hexdigest()[:12]) == (3, digest)


@pytest.mark.parametrize(
    ("family", "objective", "losses"),
    [
        ("bert", "mlm", (2.999, 0.695)),
        ("xlnet", "plm", (1.973, 0.719)),
        ("transformer-xl", "causal", (6.61, 0.854)),
        ("gpt", "causal", (0.608, 0.765)),
    ],
)
def test_pretrain_finetune_and_evaluate(tmp_path, toy_corpus, family, objective, losses):
    made = {
        "rows": shards_of(tmp_path / "rows", toy_corpus, objective=objective, length=32),
        "data": dataset_of(tmp_path / "data", train=reviews(40, 1), test=reviews(20, 2)),
    }
    stages = {
        "model": Pretrain(shards="rows", family=family, steps=6, precision="fp32"),
        "tuned": Finetune(model="model", dataset="data", precision="fp32"),
        "held_out": Evaluate(model="model", shards="rows", precision="fp32"),
        "score": Evaluate(model="tuned", dataset="data", precision="fp32"),
    }
    for name, stage in stages.items():
        made[name] = run_stage(stage, tmp_path / name, workers=GlooWorkers(), **made)
    assert (Pretrain.version, Finetune.version, Evaluate.version) == (5, 4, 4)
    assert [made[name].result.metrics["loss"] for name in ("held_out", "score")] == pytest.approx(losses, abs=2e-3)
