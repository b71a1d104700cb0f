import pickle
import random
import subprocess
import sys
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st

from pipeline.errors import UserError
from stages.objectives.shards import Shards
from stages.shard import Shard
from tests.toy import corpus_of, reviews, shards_of, stored_rows

PAD, UNK, CLS, SEP, MASK, EOD = range(6)


@given(st.integers(8, 300), st.booleans(), st.booleans(), st.floats(0.01, 0.9), st.integers(0, 99))
def test_every_row_fits_its_template(tmp_path_factory, toy_corpus, length, nsp, whole_words, mask_rate, seed):
    options = {"length": length, "nsp": nsp, "whole_words": whole_words, "mask_rate": mask_rate}
    shards = shards_of(tmp_path_factory.mktemp("rows"), toy_corpus, seed, **options)
    for row in stored_rows(shards, "validation").to_pylist():
        tokens, targets = row["tokens"], row["targets"]
        assert len(tokens) <= length
        assert [tokens[0], tokens[row["first_length"] - 1], tokens[-1]] == [CLS, SEP, SEP]
        assert not {PAD, CLS, MASK, EOD} & set(tokens[1:])
        if nsp:
            assert tokens.count(SEP) == 2
            assert 2 < row["first_length"] < len(tokens) - 1
        assert targets
        assert targets == sorted(set(targets))
        for place, shown in zip(targets, row["replacements"], strict=True):
            assert tokens[place] not in (CLS, SEP)
            assert shown in (MASK, tokens[place]) or shown > EOD


@pytest.mark.parametrize("whole_words", [False, True])
def test_the_rates_hold(tmp_path, toy_corpus, whole_words):
    shards = shards_of(tmp_path, toy_corpus, whole_words=whole_words)
    rows = [row for epoch in range(12) for row in stored_rows(shards, epoch=epoch).to_pylist()]
    fates = np.array(
        [
            (row["tokens"][at], shown)
            for row in rows
            for at, shown in zip(row["targets"], row["replacements"], strict=True)
        ]
    )
    by_luck = 0.1 / (Shards(shards.folder).objective.vocabulary.size - 6)
    assert len(fates) / sum(len(row["tokens"]) - 3 for row in rows) == pytest.approx(0.15, abs=0.003)
    assert (fates[:, 1] == MASK).mean() == pytest.approx(0.8, abs=0.006)
    assert (fates[:, 1] == fates[:, 0]).mean() == pytest.approx(0.1 + by_luck, abs=0.005)


def test_the_reported_mask_statistics_are_those_of_the_stored_rows(toy_masks):
    rows = [row for split in ("train", "validation") for row in stored_rows(toy_masks, split).to_pylist()]
    fates = [
        (row["tokens"][at], new) for row in rows for at, new in zip(row["targets"], row["replacements"], strict=True)
    ]
    metrics = toy_masks.result.metrics
    assert metrics["target_share"] == len(fates) / sum(len(row["tokens"]) - 3 for row in rows)
    assert metrics["masked_share"] == sum(new == MASK for _, new in fates) / len(fates)
    assert metrics["kept_share"] == sum(new == old for old, new in fates) / len(fates)
    assert metrics["random_share"] == sum(new not in (old, MASK) for old, new in fates) / len(fates)


def test_packed_rows_are_full_and_hold_every_token(tmp_path, toy_corpus):
    shards = shards_of(tmp_path, toy_corpus, nsp=False, length=32)
    rows = {split: stored_rows(shards, split)["tokens"].to_pylist() for split in ("train", "validation")}
    assert {len(row) for row in rows["train"][:-1]} == {32}
    kept = sum(token > EOD for split in rows.values() for row in split for token in row)
    assert kept == shards.result.counts["tokens"]


@pytest.mark.parametrize(
    ("words", "kind"),
    [(["sunshine", "friendship", "garden", "thunder"], kind) for kind in ("wordpiece", "unigram", "bpe")]
    + [(["北京", "喜欢", "电影", "朋友"], "wordpiece")],
)
def test_whole_words_are_masked_whole(tmp_path, words, kind):
    chance, gap = random.Random(0), " " * words[0].isascii()
    documents = [gap.join(chance.choices(words, k=12)) for _ in range(60)]
    inputs = corpus_of(tmp_path, documents, kind=kind, size={"bpe": 268, "wordpiece": 40, "unigram": 23}[kind])
    shards = shards_of(tmp_path, inputs, nsp=False, whole_words=True, length=4000)
    vocabulary = Shards(shards.folder).objective.vocabulary
    row = stored_rows(shards).to_pylist()[0]
    runs = np.split(row["targets"], np.flatnonzero(np.diff(row["targets"]) > 1) + 1)
    assert len(row["tokens"]) > 1.5 * 12 * 54, "words must be of several pieces for this to show anything"
    for run in runs:
        spelling = "".join(vocabulary.token(row["tokens"][place]).lstrip("#▁Ġ") for place in run)
        for word in words:
            spelling = spelling.replace(word, "")
        assert not spelling


def test_draws_past_the_stored_ones_are_those_that_would_have_been_stored(tmp_path, toy_corpus):
    few, many = (shards_of(tmp_path / str(draws), toy_corpus, draws=draws, whole_words=True) for draws in (1, 12))
    for epoch in (0, 1, 11):
        assert stored_rows(few, epoch=epoch).to_pylist() == stored_rows(many, epoch=epoch).to_pylist()
    assert stored_rows(few, epoch=0)["targets"] != stored_rows(few, epoch=1)["targets"]
    assert stored_rows(few, "validation", epoch=0) == stored_rows(few, "validation", epoch=5)


def test_pairings_pair_the_corpus_again_differently(tmp_path, toy_corpus, toy_masks):
    once, thrice = stored_rows(toy_masks), stored_rows(shards_of(tmp_path, toy_corpus, length=48, pairings=3))
    assert len(thrice) == pytest.approx(3 * len(once), rel=0.1)
    assert len({tuple(row) for row in thrice["tokens"].to_pylist()}) > 2.5 * len(once)


def test_plain_pyarrow_reads_a_split(toy_masks):
    table = pq.read_table(f"{toy_masks.folder}/train")
    assert len(table) == toy_masks.result.counts["train"]
    assert str(table.schema.field("tokens").type.value_type) == "uint16"


def test_word_level_rows_keep_the_spelling_of_unknown_words(tmp_path):
    documents = [f"The cat saw rare{letter * 2}. The cat saw odd{letter * 2}." for letter in "abcdefghijklmnopqrst"]
    shards = shards_of(tmp_path, corpus_of(tmp_path, documents, kind="word"))
    rows = stored_rows(shards).to_pylist()
    assert all(len(row["unknown"]) == row["tokens"].count(UNK) == 2 for row in rows)
    assert all(row["unknown"][0].replace("rare", "odd") == row["unknown"][1] for row in rows if row["is_next"])


@pytest.mark.parametrize("documents", [["One here. Two here. Three here."], [f"Only line {n}." for n in range(30)]])
def test_a_corpus_that_cannot_give_both_labels_is_refused(tmp_path, documents):
    inputs = corpus_of(tmp_path, documents)
    with pytest.raises(UserError, match=r"`documents`.*`nsp: false`"):
        shards_of(tmp_path / "pairs", inputs)
    assert shards_of(tmp_path / "packed", inputs, nsp=False).result.counts["train"] > 0


def test_three_long_documents_are_enough(tmp_path):
    books = [" ".join(text for text, _ in reviews(40, seed)) for seed in range(3)]
    shards = shards_of(tmp_path, corpus_of(tmp_path, books))
    assert {True, False} <= set(stored_rows(shards)["is_next"].to_pylist())
    assert set(stored_rows(shards, "validation")["is_next"].to_pylist()) == {None}


def test_a_vocabulary_that_does_not_fit_stops_the_run(tmp_path, toy_corpus):
    chinese = corpus_of(tmp_path, [f"我喜欢这部电影{n}。朋友也喜欢。" for n in range(20)])
    with pytest.raises(UserError, match="does not fit the corpus"):
        shards_of(tmp_path, {"corpus": chinese["corpus"], "vocab": toy_corpus["vocab"]})


def test_a_truncated_file_is_named(tmp_path, toy_corpus):
    shards = shards_of(tmp_path, toy_corpus)
    file = next((tmp_path / "output/train").iterdir())
    file.write_bytes(file.read_bytes()[:-100])
    with pytest.raises(UserError, match=file.name):
        stored_rows(shards)


def test_pairings_without_pairs_are_refused():
    with pytest.raises(ValueError, match="nsp"):
        Shard(corpus="corpus", vocab="vocab", nsp=False, pairings=2)


MEASURE = """
import pickle, sys, tracemalloc
import pyarrow as pa
from stages.corpus import documents
from stages.shard import Shard
from stages.vocab import Vocab
from tests.harness import run_stage
documents.CHUNK_BYTES, corpus = 1, pickle.loads(bytes.fromhex(sys.argv[2]))
import matplotlib.figure, pandas
tracemalloc.start()
vocab = run_stage(Vocab(corpus="corpus", size=70), sys.argv[1] + "/vocab", corpus=corpus)
run_stage(Shard(corpus="corpus", vocab="vocab"), sys.argv[1] + "/shards", corpus=corpus, vocab=vocab)
print(tracemalloc.get_traced_memory()[1] + pa.default_memory_pool().max_memory())
"""


def test_the_memory_of_vocab_and_shard_is_flat_when_the_corpus_grows_tenfold(tmp_path):
    corpus = corpus_of(tmp_path, [text for text, _ in reviews(4000)])["corpus"]
    index, peaks = corpus.folder.read_json("corpus.json"), []
    for copies in (2, 20):
        corpus.folder.write_json("corpus.json", index | {"train": index["train"] * copies})
        command = [sys.executable, "-c", MEASURE, tmp_path / str(copies), pickle.dumps(corpus).hex()]
        peaks.append(int(subprocess.check_output(command, cwd=Path(__file__).parents[2])))
    assert peaks[1] < 1.2 * peaks[0]
