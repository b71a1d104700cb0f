"""Adding a corpus's missing words to a loaded vocabulary."""

from types import SimpleNamespace

import pyarrow as pa
import pytest
import torch
import transformers
from pydantic import ValidationError

from pipeline.errors import UserError
from stages.model_io.artifact import ModelArtifact
from stages.pretrain import Pretrain
from stages.tokenization.encoding import encode
from stages.tokenization.vocabulary import Vocabulary
from stages.vocab import Vocab
from tests.checkpoints import load, write_checkpoint
from tests.gloo import GlooWorkers
from tests.harness import run_stage
from tests.reference import load_whole
from tests.toy import corpus_of, shards_of

NEW = ["swampmusic", "gardenoise"]
DOCUMENTS = [
    f"The swampmusic hides gardenoise {number}. The old swampmusic brings 龘 naïß." for number in range(100, 130)
]
OTHERS = "The old   garden hides (music) in antiswampmusic, sunshine."
CLASSES = {"bert": "BertForPreTraining", "modernbert": "ModernBertForMaskedLM", "gpt": "GPT2LMHeadModel"}


@pytest.fixture(scope="module")
def corpus(tmp_path_factory):
    return corpus_of(tmp_path_factory.mktemp("domain"), DOCUMENTS)["corpus"]


def extended(folder, corpus, base, **options):
    return run_stage(Vocab(corpus="corpus", extend="base", **options), folder, corpus=corpus, base=base)


def started(folder, base, rows):
    stage = Pretrain(init="base", shards="rows", steps=0, precision="fp32")
    return run_stage(stage, folder, workers=GlooWorkers(), base=base, rows=rows)


@pytest.fixture(scope="module", params=CLASSES)
def made(request, tmp_path_factory, corpus):
    folder, family = tmp_path_factory.mktemp("extension"), request.param
    model = write_checkpoint(folder / "theirs", family, getattr(transformers, CLASSES[family]))
    base = load(folder / "theirs")
    vocab = extended(folder / "vocab", corpus, base)
    objective = "causal" if family == "gpt" else "mlm"
    rows = shards_of(folder / "rows", {"corpus": corpus, "vocab": vocab}, objective=objective, length=32)
    old, new = Vocabulary.load(base.folder), Vocabulary.load(vocab.folder)
    return SimpleNamespace(model=model, base=base, vocab=vocab, rows=rows, old=old, new=new)


def ids_of(vocabulary, text):
    return encode(vocabulary, pa.array([text])).ids.tolist()


def test_new_words_are_one_token_and_old_ids_and_pieces_stay(made):
    old, new = made.old, made.new
    assert old.tokenizer.get_vocab().items() <= new.tokenizer.get_vocab().items()
    assert new.roles == old.roles
    for word in NEW:
        assert len(ids_of(old, f" {word}")) > 1
        assert [index >= old.size for index in ids_of(new, f" {word}")] == [True]
    assert ids_of(new, " antiswampmusic (swamp)   noise") == ids_of(old, " antiswampmusic (swamp)   noise")
    assert new.decode(ids_of(new, " swampmusics antigardenoise")).strip() == "swampmusics antigardenoise"
    metrics = made.vocab.result.metrics
    assert metrics["unk_rate"] == 0
    assert metrics["tokens_per_word"] < metrics["tokens_per_word_before"]
    assert (metrics["unk_rate_before"] > 0) == (old.kind == "wordpiece")


def test_init_keeps_old_embeddings_and_starts_new_ones_at_their_pieces_mean(tmp_path, made):
    model = started(tmp_path, made.base, made.rows)
    before, after = made.model.get_output_embeddings(), load_whole(type(made.model), model).get_output_embeddings()
    for name, table in before.named_parameters():
        grown = after.get_parameter(name)
        assert torch.equal(grown[: made.old.size], table[: made.old.size])
        for text in (" swampmusic", " gardenoise", "龘"):
            if len(token := ids_of(made.new, text)) == 1:
                torch.testing.assert_close(grown[token[0]], table[ids_of(made.old, text)].mean(0))
    assert ModelArtifact(model.folder).vocabulary == made.new
    stock, text = transformers.AutoTokenizer.from_pretrained(model.folder.path), DOCUMENTS[0] + OTHERS
    assert stock(text, add_special_tokens=False).input_ids == ids_of(made.new, text)


def test_the_words_that_save_most_come_first_and_another_extension_is_refused(tmp_path, corpus, made):
    one = Vocabulary.load(extended(tmp_path / "one", corpus, made.base, new_words=1).folder)
    assert [len(ids_of(one, f" {word}")) == 1 for word in NEW] == [True, False]
    other = extended(tmp_path / "other", corpus, made.base, new_words=0, min_count=1)
    objective = "mlm" if "mask" in one.roles else "causal"
    rows = shards_of(tmp_path / "rows", {"corpus": corpus, "vocab": other}, objective=objective, length=32)
    with pytest.raises(UserError, match="different vocabularies"):
        started(tmp_path / "refused", started(tmp_path / "model", made.base, made.rows), rows)


def test_what_cannot_be_extended_is_refused(tmp_path, corpus):
    unigram = run_stage(Vocab(corpus="corpus", kind="unigram"), tmp_path / "unigram", corpus=corpus)
    with pytest.raises(UserError, match="unigram vocabulary that cannot be extended"):
        extended(tmp_path, corpus, unigram)
    with pytest.raises(ValidationError, match="remove `size`"):
        Vocab(corpus="corpus", extend="base", size=100)
