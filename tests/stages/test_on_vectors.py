"""`finetune` and `evaluate` on word vectors, with each remedy for unknown words."""

import io
import shutil

import numpy as np
import pyarrow as pa
import pytest
import torch
from rich.console import Console

from pipeline.errors import UserError
from pipeline.folder import Folder
from pipeline.stage import Artifact, Inspection, Result
from stages.dataset import Dataset
from stages.embed import Embed
from stages.evaluate import Evaluate
from stages.finetune import Finetune
from stages.ingest import Ingest
from stages.load import Load
from stages.models.bilstm import BiLstm
from stages.models.config import ModelConfig
from stages.models.devices import CPU
from stages.models.packing import pack_sequences
from stages.tasks.running import task_in
from stages.tokenization.kinds import Pieces
from stages.tokenization.vocabulary import Vocabulary
from stages.vectors.exporting import export_vectors
from stages.vectors.stored import FIRST_WORD, save_vectors
from tests.gloo import GlooWorkers
from tests.harness import run_stage
from tests.reference import copy_lstm
from tests.toy import NOUNS, VERBS, dataset_of, reviews, write_conll
from tests.training import weights

RARE = {"good": ["rainbow", "holiday"], "bad": ["drizzle", "toothache"]}


def vectors_of(folder, nouns):
    """The first number tells a noun's mood."""
    words = ["the", "very", "old", ".", *VERBS, *NOUNS["good"], *NOUNS["bad"]]
    words += [noun for each in nouns.values() for noun in each if noun not in words]
    matrix = np.random.default_rng(0).normal(size=(FIRST_WORD + len(words), 6)) / 4
    for mood, sign in (("good", 1), ("bad", -1)):
        matrix[[FIRST_WORD + words.index(noun) for noun in {*NOUNS[mood], *nouns[mood]}], 0] = 2 * sign
    save_vectors(Folder.at(folder), Vocabulary.build("word", True, Pieces(words)), matrix)
    return Artifact(Folder.at(folder), Result())


@pytest.fixture(scope="module")
def small(tmp_path_factory):
    return vectors_of(tmp_path_factory.mktemp("small"), NOUNS)


def finetune(folder, vectors, data, workers=1, larger=None, **options):
    stage = Finetune(model="vectors", dataset="data", **{"width": 16, "steps": 40, "learning_rate": 0.02} | options)
    return run_stage(
        stage,
        folder,
        workers=GlooWorkers(workers),
        vectors=vectors,
        data=data,
        **({"larger": larger} if larger else {}),
    )


def evaluate(folder, model, data, **options):
    return run_stage(Evaluate(model="model", dataset="data", **options), folder, model=model, data=data)


def test_the_bilstm_equals_torchs_own_on_rows_of_unequal_length():
    network, lengths = BiLstm(ModelConfig(1, 1, 8, 1, intermediate_size=5), has_pooler=False), np.array([4, 1, 7])
    reference, block = torch.nn.LSTM(5, 4, bidirectional=True), network.blocks[0]
    copy_lstm(reference, block.forward_lstm)
    copy_lstm(reference, block.backward_lstm, "_reverse")
    rows = CPU.transfer(pack_sequences(np.zeros((3, 7)), lengths, np.arange(7) < lengths[:, None]))._replace(
        word_vectors=torch.randn(12, 5)
    )
    expected = [
        reference(torch.nn.functional.layer_norm(row, [5]))[0] for row in rows.word_vectors.split(lengths.tolist())
    ]
    torch.testing.assert_close(network(rows), torch.cat(expected))


def test_only_a_larger_set_tells_the_mood_of_words_never_seen_and_the_model_carries_it(tmp_path, small):
    rare = [(f"The {noun} {verb} old {noun}.", mood) for mood in RARE for noun in RARE[mood] for verb in VERBS]
    data = dataset_of(tmp_path, train=reviews(60), test=[*rare, *reviews(10, 1)])
    larger = vectors_of(tmp_path / "larger", RARE)
    plain = finetune(tmp_path / "unk", small, data)
    borrowing = finetune(tmp_path / "pretrained", small, data, larger=larger, oov="pretrained", oov_vectors="larger")
    shutil.rmtree(larger.folder.path)
    scores = [evaluate(tmp_path / name, model, data).result for name, model in (("a", plain), ("b", borrowing))]
    assert [each.counts["rows_with_unknown"] for each in scores] == [20, 20]
    assert [each.metrics["accuracy_with_unknown"] for each in scores] == [0.5, 1]


def test_a_random_vector_is_its_words_own_on_every_worker_and_after_a_reload(tmp_path, small):
    files = {split: write_conll(tmp_path / f"{split}.conll", 20, seed) for seed, split in enumerate(("train", "test"))}
    for path in map(tmp_path.joinpath, files.values()):
        path.write_text(path.read_text().replace("music", "rainbow").replace("swamp", "drizzle"))
    data, options = run_stage(Dataset(task="tagging", **files), tmp_path), {"oov": "random", "precision": "fp32"}
    model = finetune(tmp_path / "model", small, data, steps=250, dropout=0, **options)
    assert evaluate(tmp_path / "scores", model, data).result.metrics["f1_with_unknown"] > 0.97

    task = task_in(model.folder)
    rows = task.lay_out(pa.table({"words": [["zebra", "old", "yak"], ["Yak", "zebra"]]}))
    _, zebra, _, yak, _, yak_again, zebra_again = task.packed(rows).word_vectors.tolist()
    assert zebra == zebra_again != yak == yak_again

    one, two = (finetune(tmp_path / str(n), small, data, n, steps=2, dropout=0, **options) for n in (1, 2))
    torch.testing.assert_close(weights(one), weights(two), rtol=0, atol=1e-4)


def test_patience_prefers_a_tagger_that_finds_entities_to_a_more_accurate_one_that_finds_none(tmp_path, small):
    def conll(name, *tags):
        (tmp_path / name).write_text("\n".join(f"the O\nold O\nvery O\nmusic {tag}\n" for tag in tags))
        return str(tmp_path / name)

    files = {"train": conll("train.conll", "B-good"), "validation": conll("validation.conll", "B-good", "O", "O")}
    data = run_stage(Dataset(task="tagging", **files), tmp_path)
    model = finetune(
        tmp_path / "model", small, data, steps=60, patience=60, validation_steps=3, batch_size=2, dropout=0
    )
    assert evaluate(tmp_path / "scores", model, data).result.metrics["f1"] == model.result.metrics["word_f1"] == 0.5


def test_vectors_are_scored_on_pairs_with_unknown_words_left_out_or_remedied(tmp_path, small):
    pairs = ["music garden 9", "music swamp 1", "noise swamp 8", "noise garden 2", "old very 5", "music yak 3"]
    (tmp_path / "pairs.txt").write_text("\n".join(pairs).replace(" ", "\t"))
    data = run_stage(Dataset(task="similarity", test=str(tmp_path / "pairs.txt")), tmp_path)
    known, every = evaluate(tmp_path / "a", small, data), evaluate(tmp_path / "b", small, data, oov="random")
    assert (known.result.counts["rows"], every.result.counts["rows"]) == (5, 6)
    assert known.result.metrics["spearman"] >= 0.8
    console = Console(file=io.StringIO())
    console.print(*Evaluate(model="model", dataset="data").inspect(Inspection(every, {"data": data}, 0)))
    assert "6 rows" in console.file.getvalue()


def test_test_rows_are_looked_for_in_the_corpus_of_the_larger_set_too():
    stages = {name: Ingest(sources=[{"path": name}]) for name in ("own", "web")}
    stages |= {f"on-{name}": Embed(corpus=name, vocab="words") for name in stages}
    stages["model"] = Finetune(model="on-own", dataset="data", oov="pretrained", oov_vectors="on-web")
    stages["data"] = Dataset(test="test.csv")
    assert Evaluate(model="model", dataset="data").completed(stages).corpora == ("own", "web")
    stages |= {name: Finetune(model=f"on-{name[2:]}", dataset="data") for name in ("a-own", "a-web")}
    assert Evaluate(model="a-own", dataset="data", average_with=["a-web"]).completed(stages).corpora == ("own", "web")


def test_options_and_tasks_of_the_other_kind_of_model_are_refused(tmp_path, small, toy_bert):
    data = dataset_of(tmp_path, train=reviews(4), test=reviews(4))
    with pytest.raises(UserError, match="`width` is for a BiLSTM on word vectors"):
        finetune(tmp_path / "model", toy_bert, data)
    with pytest.raises(UserError, match="has no head for a dataset's task"):
        evaluate(tmp_path / "scores", small, data)


def test_a_loaded_file_of_vectors_gives_neighbours_trains_a_bilstm_and_is_no_network(tmp_path, small, toy_masks):
    export_vectors(small.folder, Folder.at(tmp_path), {"format": "glove"})
    (file,) = tmp_path.iterdir()
    stage = Load(source=str(file))
    loaded = run_stage(stage, tmp_path / "loaded")
    (answer,) = stage.predict(loaded, ["music"], {"top": 3})
    assert {word for word in NOUNS["good"] if word in answer.line} == set(NOUNS["good"])
    data = dataset_of(tmp_path, train=reviews(40), test=reviews(10, 1))
    assert (
        evaluate(tmp_path / "scores", finetune(tmp_path / "model", loaded, data), data).result.metrics["accuracy"] == 1
    )
    with pytest.raises(UserError, match="that stage holds word vectors"):
        run_stage(Evaluate(model="model", shards="rows"), tmp_path / "wrong", model=loaded, rows=toy_masks)
