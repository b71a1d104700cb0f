import json

import pytest
import transformers
from tokenizers import AddedToken, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors, trainers

from pipeline.folder import Folder
from stages.tokenization.vocabulary import Vocabulary
from tests.stages.tokenization.samples import KINDS, chinese, english, ingest, learn


@pytest.fixture(scope="session")
def vocabularies(tmp_path_factory):
    """One of each kind, and some with the pipelines of published models."""
    root = tmp_path_factory.mktemp("vocabularies")
    texts = english(150) + chinese(60)
    corpus = ingest(root / "corpus", texts)
    folders = {kind: learn(root / kind, corpus, kind=kind, size=2000).folder for kind in KINDS}

    bert = Tokenizer(models.WordPiece(unk_token="[UNK]"))
    bert.normalizer, bert.pre_tokenizer = normalizers.BertNormalizer(), pre_tokenizers.BertPreTokenizer()
    special = ["[PAD]", "[MASK]", "[UNK]", "[SEP]", "[CLS]"]
    bert.train_from_iterator(texts, trainers.WordPieceTrainer(vocab_size=1500, special_tokens=special))
    bert.decoder = decoders.WordPiece()
    bert.enable_truncation(8)

    gpt2 = Tokenizer(models.BPE())
    gpt2.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    gpt2.post_processor, gpt2.decoder = processors.ByteLevel(), decoders.ByteLevel()
    trainer = trainers.BpeTrainer(vocab_size=1500, initial_alphabet=pre_tokenizers.ByteLevel.alphabet())
    gpt2.train_from_iterator([*texts, *["a   b\n\n\n c \u3000 d\t\t, '',"] * 50], trainer)
    gpt2.add_special_tokens(["<|endoftext|>"])

    foreign = {"bert": bert, "gpt2": gpt2}
    for name, like in {"modernbert": gpt2, "prefixed": gpt2, "bert-added": bert, "bert-phrases": bert}.items():
        foreign[name] = Tokenizer.from_str(like.to_str())
    foreign["modernbert"].normalizer = normalizers.NFC()
    foreign["modernbert"].add_tokens(["|||IP_ADDRESS|||", "    ", "   ", "  ", "[unused0]"])
    foreign["prefixed"].pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=True)
    foreign["bert-added"].add_tokens(["E-mail", "nan", AddedToken("y", single_word=True), AddedToken("1", lstrip=True)])
    foreign["bert-phrases"].add_tokens(["x y", "我们", AddedToken(",", rstrip=True)])

    pieces = json.loads(folders["unigram"].read("tokenizer.json"))["model"]["vocab"][6:]
    special = ["<unk>", "<s>", "</s>", "<cls>", "<sep>", "<pad>", "<mask>", "<eod>", "<eop>"]
    xlnet = transformers.XLNetTokenizer(vocab=[*((token, 0.0) for token in special), *map(tuple, pieces)])
    xlnet.save_pretrained(root / "xlnet")
    folders["xlnet"] = Folder.at(root / "xlnet")

    for name, tokenizer in foreign.items():
        folders[name] = Folder.at(root / name)
        folders[name].write("tokenizer.json", tokenizer.to_str().encode())
        folders[name].write_json("tokenizer_config.json", {})
    return {name: Vocabulary.load(folder) for name, folder in folders.items()}
