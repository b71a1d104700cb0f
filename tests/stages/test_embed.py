import random
import warnings
from dataclasses import dataclass

import numpy as np
import pytest
from gensim.models import KeyedVectors
from matplotlib import font_manager
from matplotlib.figure import Figure
from pydantic import ValidationError
from rich.console import Console

from pipeline.errors import UserError
from pipeline.folder import Folder
from pipeline.options import Allocation
from pipeline.stage import Inspection
from stages.embed import Embed
from stages.vectors import word2vec
from stages.vectors.arrays import unit_rows
from stages.vectors.picture import WordMap
from stages.vectors.stored import FIRST_WORD, Vectors
from stages.vocab import Vocab
from tests.harness import InlineWorkers, Recorder, run_stage
from tests.stages.vectors.made import WIDTH, noise
from tests.toy import corpus_of

TOPICS = [
    ["walking", "running", "jumping", "swimming", "climbing"],
    ["violin", "cello", "flute", "oboe", "harp"],
    ["北京", "上海", "广州", "深圳", "天津"],
]
LATE = ["oak", "elm", "ash", "yew", "fir"]
METHODS = ["skipgram", "cbow", "fasttext", "glove"]


def documents():
    """Each is about one topic, but for a long one that turns to another after 11,000 words. Chinese has no spaces."""
    chance = random.Random(0)

    def about(topic, count):
        return (" " * topic[0].isascii()).join(chance.choices(topic, k=count))

    short = [f"{about(TOPICS[n % 3], 15)}\xa0once{n}\u3000{about(TOPICS[n % 3], 15)}" for n in range(300)]
    return [*short, f"{about(TOPICS[0], 11_000)} {about(LATE, 3000)}"]


@pytest.fixture(scope="module")
def inputs(tmp_path_factory):
    return corpus_of(tmp_path_factory.mktemp("corpus"), documents(), validation=0, kind="word")


@pytest.fixture(autouse=True)
def drawn(monkeypatch):
    """Writing a figure out takes longer than the training does."""
    labels = []
    monkeypatch.setattr(Figure, "savefig", lambda figure, *_, **__: labels.extend(figure.axes[0].texts))
    return labels


def stage_for(method="skipgram", **options):
    small = {"width": WIDTH, "epochs": 40, "x_max": 10} if method == "glove" else {"width": WIDTH, "subsample": 0.02}
    return Embed(corpus="corpus", vocab="vocab", method=method, **small | options)


class TwoCores(InlineWorkers):
    def __init__(self):
        self.allocation = Allocation(workers=2, cpus=1)


@pytest.mark.parametrize("method", METHODS)
def test_words_of_a_topic_end_up_together(inputs, tmp_path, monkeypatch, drawn, method):
    monkeypatch.setattr(word2vec, "BLOCK_TOKENS", 2000)
    stage, reporter = stage_for(method), Recorder()
    made = run_stage(stage, tmp_path, workers=TwoCores(), reporter=reporter, **inputs)
    vectors = Vectors(made.folder)
    assert (vectors.matrix.shape, vectors.vocabulary) == ((26, WIDTH), Vectors(inputs["vocab"].folder).vocabulary)
    for topic in [*TOPICS, LATE]:
        for answer in stage.predict(made, topic, {"top": 4}):
            assert {each["word"] for each in answer.data["neighbours"]} == set(topic) - {answer.data["text"]}
    assert np.linalg.norm(vectors.matrix[vectors.vocabulary.unk]) > 0.3

    steps, losses = zip(*((step, values["loss"]) for step, values in reporter.logged), strict=True)
    assert steps == tuple(range(1, stage.setting("epochs") + 1))
    assert losses[0] > losses[-1] == made.result.metrics["loss"]
    assert made.result.counts["tokens"] == 300 * 31 + 14_000
    # Four topics do not fit on a plane, so two may share a place, and then one label.
    assert len({label.get_text() for label in drawn} & {*TOPICS[0], *TOPICS[1], *LATE}) >= 2

    stage.export(made, Folder.at(tmp_path / "export"), {})
    exported = KeyedVectors.load_word2vec_format(tmp_path / "export/vectors.txt")
    assert np.array_equal(exported[vectors.index.words], vectors.matrix[FIRST_WORD:])
    console = Console(width=200)
    with console.capture() as shown:
        console.print(*stage.inspect(Inspection(made, inputs, 0)))
    assert f"20 words in {WIDTH} dimensions" in shown.get()


def test_fasttext_places_a_new_word_by_its_spelling(inputs, tmp_path):
    stage = stage_for("fasttext")
    made = run_stage(stage, tmp_path, **inputs)
    for answer, topic in zip(stage.predict(made, ["Talking", "violins", "南京"], {"top": 1}), TOPICS, strict=True):
        assert answer.data["neighbours"][0]["word"] in topic


@dataclass
class Dying(Recorder):
    last: int = 0

    def metrics(self, step, values):
        if step == self.last:
            raise KeyboardInterrupt


@pytest.mark.parametrize("method", ["fasttext", "glove"])
def test_a_run_killed_twice_ends_as_an_unbroken_one(inputs, tmp_path, method):
    stage, earlier, reporter = stage_for(method, epochs=5), [], Recorder()
    for last in (3, 4):
        with pytest.raises(KeyboardInterrupt):
            run_stage(stage, tmp_path / str(last), reporter=Dying(last=last), earlier_work=earlier, **inputs)
        earlier.insert(0, Folder.at(tmp_path / str(last) / "work"))
    resumed = run_stage(stage, tmp_path / "resumed", reporter=reporter, earlier_work=earlier, **inputs)
    unbroken = run_stage(stage, tmp_path / "unbroken", **inputs)
    assert [step for step, _ in reporter.logged] == [4, 5]
    assert np.array_equal(Vectors(resumed.folder).matrix, Vectors(unbroken.folder).matrix)


@pytest.mark.parametrize(("corrupt_epochs", "expected_epochs"), [("3", [3, 4, 5]), ("23", [1, 2, 3, 4, 5])])
def test_resume_uses_the_newest_intact_checkpoint(inputs, tmp_path, corrupt_epochs, expected_epochs):
    stage = stage_for(epochs=5)
    with pytest.raises(KeyboardInterrupt):
        run_stage(stage, tmp_path / "killed", reporter=Dying(last=4), **inputs)
    for epoch in corrupt_epochs:
        path = tmp_path / "killed/work/checkpoints" / epoch
        content = bytearray(path.read_bytes())
        content[len(content) // 2] ^= 1
        path.write_bytes(content)
    reporter = Recorder()
    earlier_work = [Folder.at(tmp_path / "killed/work")]
    resumed = run_stage(stage, tmp_path / "resumed", reporter=reporter, earlier_work=earlier_work, **inputs)
    uninterrupted = run_stage(stage, tmp_path / "uninterrupted", **inputs)
    assert [epoch for epoch, _ in reporter.logged] == expected_epochs
    assert len(resumed.result.notes) == len(corrupt_epochs)
    assert np.array_equal(Vectors(resumed.folder).matrix, Vectors(uninterrupted.folder).matrix)


@pytest.mark.parametrize(
    ("method", "loss"), [("skipgram", 1.5344), ("cbow", 1.4964), ("fasttext", 1.5416), ("glove", 0.016974)]
)
def test_golden(inputs, tmp_path, method, loss):
    """If a figure here must change, raise the stage's `version` with it."""
    made = run_stage(Embed(corpus="corpus", vocab="vocab", method=method, width=WIDTH), tmp_path, **inputs)
    assert (Embed.version, made.result.metrics["loss"]) == (1, pytest.approx(loss, rel=2e-3))


def test_words_that_the_corpus_lacks_become_unknown(inputs, tmp_path):
    other = corpus_of(tmp_path, ["harp oboe " * 50, "cello flute " * 50], validation=0, kind="word")
    made = run_stage(stage_for(), tmp_path / "vectors", corpus=other["corpus"], vocab=inputs["vocab"])
    vectors = Vectors(made.folder)
    assert sorted(vectors.index.words) == ["cello", "flute", "harp", "oboe"]
    assert np.linalg.norm(unit_rows(vectors.matrix), axis=1).round().tolist() == [0, 1, 0, 0, 0, 0, 1, 1, 1, 1]
    with pytest.raises(UserError, match="does not fit the corpus"):
        run_stage(stage_for(), tmp_path / "misfit", corpus=inputs["corpus"], vocab=other["vocab"])


def test_only_a_word_vocabulary_will_do(toy_corpus, tmp_path):
    with pytest.raises(UserError, match="`vocab` is wordpiece"):
        stage_for().check({"vocab": Vocab(corpus="corpus")})
    with pytest.raises(UserError, match="`vocab` is wordpiece"):
        run_stage(stage_for(), tmp_path, **toy_corpus)


def test_another_methods_option_is_refused():
    with pytest.raises(ValidationError, match="`negatives` is an option of `method: skipgram`, not of glove"):
        stage_for("glove", negatives=3)


def test_a_wide_window_does_not_overshoot(inputs, tmp_path):
    made = run_stage(stage_for(window=60, epochs=1), tmp_path, **inputs)
    assert made.result.metrics["loss"] < 3


@pytest.mark.parametrize(("method", "rate"), [("skipgram", 1), ("skipgram", 1e20), ("glove", 1e20)])
def test_a_run_that_diverges_or_has_no_pairs_stops(inputs, tmp_path, method, rate):
    with pytest.raises(UserError, match="diverged in epoch 1"):
        run_stage(stage_for(method, learning_rate=rate), tmp_path / "wild", **inputs)
    lone = corpus_of(tmp_path, LATE, validation=0, kind="word", min_count=1)
    with pytest.raises(UserError, match="no word had a neighbour"):
        run_stage(stage_for(method), tmp_path / "lone", **lone)


def test_the_map_numbers_the_words_that_no_font_has(monkeypatch):
    own = [font for font in font_manager.fontManager.ttflist if "mpl-data" in font.fname]
    monkeypatch.setattr(font_manager.fontManager, "ttflist", own)
    word_map, figure = WordMap.of([""] * FIRST_WORD + ["$\\x$", "北京", "harp"], noise(9, 4)), Figure()
    word_map.draw(figure)
    with warnings.catch_warnings(action="error"):
        figure.draw_without_rendering()
    assert {label.get_text() for label in figure.axes[0].texts} == {"$\\x$", "#2", "harp"}
    assert "\n2\t北京\t" in word_map.listing()
