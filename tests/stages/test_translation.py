"""Parallel text, the Transformer beside `transformers`' Marian, beam search, and BLEU beside sacreBLEU."""

import itertools

import numpy as np
import pyarrow.parquet as pq
import pytest
import sacrebleu
import torch
import transformers
from torch.nn.functional import cross_entropy
from torch.nn.utils.rnn import pad_sequence

from pipeline.errors import UserError
from stages.corpus.examples import Examples
from stages.dataset import Dataset
from stages.evaluate import Evaluate, _require_head
from stages.finetune import Finetune
from stages.ingest import Ingest
from stages.load import Load
from stages.model_io.artifact import build_hf_config
from stages.model_io.hf_weights import to_hf_tensors
from stages.models.config import ModelConfig
from stages.models.devices import CPU
from stages.models.packing import pack_concatenated
from stages.models.registry import FAMILIES
from stages.models.transformer import TranslationModel
from stages.objectives.shards import Shards
from stages.pretrain import Pretrain
from stages.tasks.beams import search
from stages.vocab import Vocab
from tests.checkpoints import reloaded
from tests.gloo import GlooWorkers
from tests.harness import run_stage
from tests.reference import load_whole, randomised
from tests.toy import shards_of, stored_rows, translations, write_parallel, write_rows
from tests.training import assert_resumes_bit_for_bit, assert_same_model, pretrain, resume_on_changing_workers

TRAIN, TEST = translations(400), [*translations(30, 1), ("The garden.", "Ein schöner Garten, nicht wahr?")]


@pytest.fixture(scope="module")
def pairs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("pairs")
    splits = {"train": TRAIN, "validation": translations(20, 2), "test": TEST}
    return run_stage(
        Dataset(task="translation", **{name: write_parallel(folder / name, rows) for name, rows in splits.items()}),
        folder,
    )


@pytest.fixture(scope="module")
def rows(tmp_path_factory, pairs):
    folder = tmp_path_factory.mktemp("rows")
    vocab = run_stage(Vocab(corpus="corpus", kind="bpe", size=330), folder / "vocab", corpus=pairs)
    return shards_of(folder, {"corpus": pairs, "vocab": vocab}, objective="parallel", length=40)


@pytest.fixture(scope="module")
def translator(tmp_path_factory, rows):
    options = {"width": 32, "inner": 64, "steps": 160, "batch_size": 12, "learning_rate": 0.01, "log_steps": 50}
    return pretrain(tmp_path_factory.mktemp("model"), rows, family="transformer", **options)


def test_two_columns_read_as_two_files_and_odd_line_separators_shift_nothing(tmp_path):
    lines = [("One\u2028line.", "Eine\x85Zeile."), ("", ""), ('"Two', "NA")]
    files = write_parallel(tmp_path / "a", lines)
    (tmp_path / "a.de").write_bytes(
        b"\xef\xbb\xbf" + (tmp_path / "a.de").read_bytes().replace(b"\n", b"\r\n") + b"\r\n"
    )
    table = write_rows(tmp_path / "a.jsonl", lines)
    made = [
        run_stage(Dataset(task="translation", test=test), tmp_path / str(n)) for n, test in enumerate((files, table))
    ]
    first, second = (Examples(each.folder).read("test") for each in made)
    assert first.equals(second)
    assert (len(first), first["text"][1].as_py(), first["label"][1].as_py()) == (2, '"Two', "NA")


@pytest.mark.parametrize("end", ["\n", "\r\n", "\r"])
def test_a_stray_carriage_return_shifts_no_pair(tmp_path, end):
    files, stray = write_parallel(tmp_path / "a", translations(2)), " " if end == "\r" else "\r"
    (tmp_path / "a.en").write_bytes(f"One{stray}cat{end}Two dogs{end}".encode())
    (tmp_path / "a.de").write_bytes(f"Eine Katze{end}Zwei{stray}Hunde{end}".encode())
    rows = Examples(run_stage(Dataset(task="translation", test=files), tmp_path).folder).read("test")
    assert rows.select(["text", "label"]).to_pydict() == {
        "text": ["One cat", "Two dogs"],
        "label": ["Eine Katze", "Zwei Hunde"],
    }


@pytest.mark.parametrize("blank_lines", [0, 2, 4])
def test_files_of_unequal_length_are_refused_with_both_counts(tmp_path, blank_lines):
    files = write_parallel(tmp_path / "a", translations(5))
    (tmp_path / "a.de").write_text("Eins\nZwei\nDrei\n" + "\n" * blank_lines)
    with pytest.raises(UserError, match=r"a\.en has 5 lines and a\.de has 3"):
        run_stage(Dataset(task="translation", test=files), tmp_path)


def test_a_budget_of_tokens_counts_both_sides(rows):
    stage = Pretrain(shards="rows", family="transformer", tokens=40 * 5 * 100, batch_size=5)
    assert stage.compute_step_count(Shards(rows.folder).split("train"), 5, 1) == pytest.approx(100, abs=3)


def test_a_loaded_translator_is_adapted_and_scored_but_not_fine_tuned(tmp_path, translator):
    stages = {
        "pairs": Dataset(task="translation", train=write_parallel(tmp_path / "a", translations(5))),
        "loaded": Load(source="./model"),
        "adapted": Pretrain(init="loaded", shards="rows", label_smoothing=0.2),
    }
    stages["adapted"].check(stages)
    _require_head(stages, "adapted", "translation")
    with pytest.raises(UserError, match="`loaded` translates; to adapt it"):
        Finetune(model="loaded", dataset="labels")._start({"loaded": translator.folder})


def test_init_keeps_label_smoothing_unless_it_is_set(tmp_path, rows):
    parent = pretrain(tmp_path / "parent", rows, family="transformer", label_smoothing=0.3, steps=0)
    for expected, options in {0.3: {}, 0.1: {"label_smoothing": 0.1}}.items():
        stage = Pretrain(init="parent", shards="rows", steps=0, validation_rows=2, **options)
        child = run_stage(stage, tmp_path / str(expected), workers=GlooWorkers(), parent=parent, rows=rows)
        assert child.folder.read_json("config.json")["clozeline"]["label_smoothing"] == expected


def test_rows_hold_every_pair_once_and_batches_go_by_tokens(rows):
    objective, stored = Shards(rows.folder).objective, stored_rows(rows)
    sides = objective.vocabulary.decode(itertools.chain(*stored["tokens"].to_pylist())).split("[EOD]")[:-1]
    assert sorted(zip(sides[::2], sides[1::2], strict=True)) == sorted(TRAIN)
    assert [objective.batch(stored.slice(at, 20)).counts["tokens"] for at in (0, 20)] == pytest.approx(
        [800] * 2, abs=25
    )


def test_an_overlong_pair_is_in_no_split_of_the_shards_and_the_advice_is_to_raise_length(tmp_path, rows):
    splits = {"train": TRAIN[:9], "validation": [*TRAIN[:9], ("The noise. " * 300, "Lärm.")]}
    files = {name: write_parallel(tmp_path / name, own) for name, own in splits.items()}
    inputs = {"corpus": run_stage(Dataset(task="translation", **files), tmp_path), "vocab": rows}
    made = shards_of(tmp_path / "rows", inputs, objective="parallel")
    assert (made.result.counts["pairs"], made.result.counts["unfit_pairs"]) == (18, 1)

    files = write_parallel(tmp_path / "long", splits["validation"][-1:])
    inputs["corpus"] = run_stage(Dataset(task="translation", train=files, test=files), tmp_path / "long-pairs")
    with pytest.raises(UserError, match="raise `length`"):
        shards_of(tmp_path / "none", inputs, objective="parallel")


@pytest.mark.parametrize(
    ("stage", "message"),
    [
        (Evaluate(model="adapted", dataset="labels"), "`adapted` has no head"),
        (Evaluate(model="tuned", dataset="labels", baseline="adapted"), "`adapted` has no head"),
        (Evaluate(model="further", dataset="labels"), "`further` translates"),
        (Finetune(model="further", dataset="labels"), "`further` translates"),
        (Finetune(model="adapted", dataset="labels", width=8), "`width` is for a BiLSTM"),
        (Pretrain(shards="rows", init="bert", label_smoothing=0.2), "is for `family: transformer`"),
    ],
)
def test_a_translator_and_a_language_model_are_told_apart_before_either_is_trained(stage, message):
    stages = {"bert": Pretrain(shards="rows"), "translator": Pretrain(shards="rows", family="transformer")}
    stages |= {"adapted": Pretrain(shards="rows", init="bert"), "further": Pretrain(shards="rows", init="translator")}
    stages |= {"tuned": Finetune(model="bert", dataset="labels"), "labels": Dataset(train="rows.csv")}
    stages["pairs"] = Dataset(task="translation", train="pairs.csv")
    Evaluate(model="further", dataset="pairs", baseline="translator").check(stages)
    with pytest.raises(UserError, match=message):
        stage.check(stages)


def test_the_rate_rises_and_then_falls_as_the_papers():
    stage, steps = Pretrain(shards="rows", schedule="inverse-sqrt", warmup=0.25), np.arange(1, 65)
    papers = np.minimum(steps**-0.5, steps * 16**-1.5)
    assert [stage.get_lr_multiplier(step, 64) for step in range(64)] == pytest.approx(papers / papers.max())


def test_the_loss_and_its_smoothing_equal_marians(rows):
    objective = Shards(rows.folder).objective
    shape, end = (
        ModelConfig(objective.vocabulary.size, 2, 16, 2, 24, 64, norm_epsilon=1e-5, label_smoothing=0.1),
        objective.vocabulary.eod,
    )
    network, stored = randomised(TranslationModel(shape)), stored_rows(rows).slice(0, 3)
    sums, _ = network(CPU.transfer(objective.batch(stored)))

    tokens = torch.tensor(list(itertools.chain(*stored["tokens"].to_pylist())))
    sides = tokens.tensor_split(torch.nonzero(tokens == end)[:-1, 0] + 1)
    source, labels = pad_sequence(sides[::2], True), pad_sequence(sides[1::2], True, -100)
    twin = transformers.MarianMTModel(
        transformers.MarianConfig(
            **build_hf_config(FAMILIES["transformer"], network), pad_token_id=0, decoder_start_token_id=end
        )
    ).eval()
    twin.load_state_dict(to_hf_tensors(network, network.state_dict()), strict=False)
    logits = twin(source, source > 0, labels=labels).logits.transpose(1, 2)
    torch.testing.assert_close(sums["loss"], cross_entropy(logits, labels, reduction="sum"))
    smoothed = cross_entropy(logits, labels, reduction="sum", label_smoothing=0.1)
    torch.testing.assert_close(sums["loss"] + sums["penalty"], smoothed)


def uncached_search(network, source, beam, penalty, end, allowed):
    """One sentence, with a whole pass for each hypothesis at each step."""
    alive, ended, limit = [(0.0, [end])], [], 2 * len(source) + 10
    for length in range(1, limit + 1):
        candidates = []
        for score, tokens in alive:
            both = (CPU.transfer(pack_concatenated(np.array(ids), np.array([len(ids)]))) for ids in (tokens, source))
            chances = (network.backbone(*both)[-1] @ network.backbone.token_embedding.weight.T).log_softmax(0)
            candidates += [(score + chances[token].item(), [*tokens, token]) for token in allowed]
        candidates.sort(reverse=True)
        ends = [each for each in candidates[:beam] if each[1][-1] == end or length == limit]
        ended += [(score / ((5 + length) / 6) ** penalty, tokens) for score, tokens in ends]
        alive = [each for each in candidates if each[1][-1] != end][:beam]
        if len(ended) >= beam:
            break
    return [token for token in max(ended)[1] if token != end]


@pytest.mark.parametrize(("beam", "penalty"), [(1, 0.6), (3, 0), (3, 2)])
@torch.no_grad()
def test_batched_search_from_a_cache_equals_a_plain_one_and_a_beam_of_one_is_greedy(beam, penalty):
    network = randomised(TranslationModel(ModelConfig(9, 2, 16, 2, 24, norm_epsilon=1e-5)), seed=3).eval()
    for parameter in network.backbone.decoder.parameters():
        parameter *= 3 if parameter.ndim == 2 else 1  # so that what it says depends on what it has read and said
    sources = [[3, 1], [4, 5, 6, 7, 1], [8, 8, 1], [1], [2, 6, 1]]
    packed = CPU.transfer(pack_concatenated(np.concatenate(sources), np.array(list(map(len, sources)))))
    found = [row.tolist() for row in search(network, packed, beam, penalty, 1, torch.tensor([0]))]
    assert found == [uncached_search(network, source, beam, penalty, 1, range(1, 9)) for source in sources]
    assert len(set(map(len, found))) > 1


def test_it_learns_to_translate_and_is_scored_as_sacrebleu_scores_it(tmp_path, translator, pairs):
    stage = Evaluate(model="model", dataset="pairs", precision="fp32")
    metrics = run_stage(stage, tmp_path, model=translator, pairs=pairs).result.metrics
    predicted, references = (
        pq.read_table(tmp_path / "output")["predicted"].to_pylist(),
        [[target for _, target in TEST]],
    )
    assert 50 < metrics["bleu"] == pytest.approx(sacrebleu.corpus_bleu(predicted, references).score)
    assert 1 > metrics["chrf"] == pytest.approx(sacrebleu.corpus_chrf(predicted, references).score / 100)


def test_stock_transformers_gives_the_same_greedy_translations(translator):
    texts = [source for source, _ in TEST[-6:]]
    ours = Pretrain(shards="rows").predict(translator, [*texts, ""], {"beam": 1, "precision": "fp32"})
    tokenizer = transformers.AutoTokenizer.from_pretrained(translator.folder.path)
    model = load_whole(transformers.AutoModelForSeq2SeqLM, translator)
    theirs = model.generate(**tokenizer(texts, padding=True, return_tensors="pt"), num_beams=1, max_new_tokens=30)
    assert [each.line for each in ours] == [*tokenizer.batch_decode(theirs, skip_special_tokens=True), ""]


def test_a_beam_wider_than_the_vocabulary_is_refused(translator):
    with pytest.raises(UserError, match="wider than the vocabulary"):
        list(Pretrain(shards="rows").predict(translator, ["The garden."], {"beam": 1000}))


def test_it_resumes_exactly_on_changing_workers(tmp_path, rows):
    options = {"family": "transformer", "schedule": "inverse-sqrt"}
    assert_same_model(
        pretrain(tmp_path / "one", rows, **options), resume_on_changing_workers(tmp_path, rows, **options)
    )


def test_a_corpus_can_exclude_both_sides_of_the_held_out_pairs(tmp_path, pairs):
    source = write_rows(tmp_path / "text.jsonl", [(text,) for text in (*TEST[-1], "Etwas anderes.")])
    counts = run_stage(Ingest(sources=[source], exclude="pairs"), tmp_path, pairs=pairs).result.counts
    assert (counts["dropped_excluded"], counts["rows_out"]) == (2, 1)


def test_an_exported_translator_loads_again(tmp_path, translator):
    assert reloaded(translator, tmp_path) == translator.folder.read("model.safetensors")


def test_it_resumes_bit_for_bit_with_dropout(tmp_path, rows):
    assert_resumes_bit_for_bit(tmp_path, rows, family="transformer")
