import pickle

import pyarrow as pa
import pytest
from tokenizers import Tokenizer, models
from transformers import AutoTokenizer

from pipeline.errors import UserError
from pipeline.folder import Folder
from stages.tokenization.encoding import encode
from stages.tokenization.kinds import Pieces
from stages.tokenization.vocabulary import Vocabulary
from tests.stages.tokenization.samples import KINDS, chinese, english

CLS, SEP = 2, 3


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(
    ("template", "model_type"), [("bert", None), ("bert", "bert"), ("xlnet", "xlnet"), ("causal", "gpt2")]
)
def test_transformers_loads_it_with_our_ids_and_the_familys_template(
    vocabularies, tmp_path, kind, template, model_type
):
    vocabulary, folder = vocabularies[kind], Folder.at(tmp_path)
    vocabulary.save(folder, template, max_length=512)
    if model_type:
        folder.write_json("config.json", {"model_type": model_type})
    stock = AutoTokenizer.from_pretrained(tmp_path)

    texts = [english(1, seed=5)[0].replace("[", ""), "Naïve  CAFÉ!" + ("" if kind == "word" else chinese(1, seed=5)[0])]
    a, b = (encode(vocabulary, pa.array([text])).ids.tolist() for text in texts)
    single, pair, types = {
        "bert": ([CLS, *a, SEP], [CLS, *a, SEP, *b, SEP], [0] * (len(a) + 2) + [1] * (len(b) + 1)),
        "xlnet": ([*a, SEP, CLS], [*a, SEP, *b, SEP, CLS], [0] * (len(a) + 1) + [1] * (len(b) + 1) + [2]),
        "causal": ([5, *a], [5, *a, 5, *b], None),
    }[template]
    assert stock(texts[0])["input_ids"] == single
    assert (stock(*texts)["input_ids"], stock(*texts).get("token_type_ids")) == (pair, types)
    assert (len(stock), stock.model_max_length) == (vocabulary.size, 512)
    assert (stock.pad_token_id, stock.unk_token_id, stock.mask_token_id, stock.eos_token_id) == (0, 1, 4, 5)
    assert stock.bos_token_id == (5 if template == "causal" else None)
    assert stock.padding_side == ("left" if template == "xlnet" else "right")

    ours = encode(vocabulary, pa.array(["a [MASK]"])).ids.tolist()
    assert stock("a [MASK]", add_special_tokens=False, split_special_tokens=True)["input_ids"] == ours
    assert vocabulary.mask in stock("a [MASK]")["input_ids"]


@pytest.mark.parametrize("kind", KINDS)
def test_the_digest_survives_templates_and_pickling(vocabularies, tmp_path, kind):
    vocabulary = vocabularies[kind]
    for template in ("bert", "xlnet", "causal"):
        vocabulary.save(Folder.at(tmp_path), template)
        again = pickle.loads(pickle.dumps(Vocabulary.load(Folder.at(tmp_path))))
        assert (again.digest, again.kind) == (vocabulary.digest, kind)
        assert again.mask not in again.tokenizer.encode("[MASK]").ids


def test_the_digest_follows_ids_and_normalisation():
    variants = [(True, ["a", "b"]), (True, ["b", "a"]), (False, ["a", "b"])]
    assert len({Vocabulary.build("wordpiece", lower, Pieces(tokens)).digest for lower, tokens in variants}) == 3


def test_other_peoples_special_tokens_are_found_by_role(vocabularies):
    bert, gpt2 = vocabularies["bert"], vocabularies["gpt2"]
    assert (bert.pad, bert.mask, bert.unk, bert.sep, bert.cls) == (0, 1, 2, 3, 4)
    assert gpt2.special_ids.tolist() == [gpt2.eod] == [gpt2.size - 1]
    with pytest.raises(UserError, match="no mask_token"):
        _ = gpt2.mask


def test_xlnets_documents_end_with_its_own_token(vocabularies):
    xlnet = vocabularies["xlnet"]
    assert [xlnet.token(index) for index in (xlnet.cls, xlnet.sep, xlnet.eod)] == ["<cls>", "<sep>", "<eod>"]


@pytest.mark.parametrize("kind", KINDS)
def test_decoding_reads_as_the_text_did(vocabularies, kind):
    vocabulary, text = vocabularies[kind], "don't e-mail (1984) naïve!"
    for sample in (text, "我们喜欢，手机。"):
        assert vocabulary.decode(encode(vocabulary, pa.array([sample])).ids) == sample
    ids = [vocabulary.cls, *encode(vocabulary, pa.array([" naïve"])).ids, vocabulary.mask]
    assert vocabulary.decode(ids).replace(" ", "") == "[CLS]naïve[MASK]"


def test_the_size_covers_every_id_when_some_are_unused():
    tokenizer = Tokenizer(models.WordPiece({"[UNK]": 0, "a": 3, ',"model":{': 7}, unk_token="[UNK]"))
    tokenizer.add_special_tokens([',"model":{'])
    assert Vocabulary.of(tokenizer, {}).size == 8
