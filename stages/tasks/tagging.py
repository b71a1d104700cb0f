"""A tag for each word, read at its first piece. A long sentence is read in windows, so no word is lost."""

import re
import unicodedata
from collections.abc import Sequence
from dataclasses import replace
from functools import cache, partial
from itertools import accumulate, pairwise
from typing import TYPE_CHECKING, Any, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from pipeline.stage import Prediction
from stages.corpus.sources import listed
from stages.tasks.entities import Entities, spell_entities, with_beginnings
from stages.tasks.inputs import arrange, encode_some, room_in, windows
from stages.tasks.labels import (
    chances,
    compute_majority_fraction,
    draw_confusion,
    find_only_label,
    ids_of,
    in_models_order,
    unseen_in,
)
from stages.tasks.segmentation import Segmenter, Span, build_lexicon, infer_word_conventions
from stages.tasks.task import Setup, Task, extended, share
from stages.tokenization.kinds import HAN
from stages.tokenization.spans import Spans, as_lists, from_lists

if TYPE_CHECKING:
    from matplotlib.figure import Figure

    from stages.model_io.artifact import ModelArtifact


@cache
def _get_combining_marks() -> str:
    """Return the combining marks and joiners as a character class body. `re` excludes them from `\\w`."""
    characters = map(chr, range(0x300, 0x20000))
    return "".join(character for character in characters if unicodedata.category(character)[0] == "M") + "\u200c\u200d"


@cache
def _compile_word_pattern(split_letters: bool, split_digits: bool) -> re.Pattern[str]:
    """As in the treebanks and CoNLL: punctuation and clitics are words, but U.S., well-known and 1,000.5 are whole."""
    mark = f"[{_get_combining_marks()}]"
    digit_exclusion = r"\d" if split_digits else ""
    letter = r"\d" if split_letters else rf"[^\W{HAN}{digit_exclusion}]"
    if split_letters and split_digits:
        return re.compile(rf"[{HAN}]+|\S{mark}*")
    compound = rf"(?:{letter}{mark}*)+(?:(?:[-&]|(?<=\d)[.,:](?=\d))(?:{letter}{mark}*)+)*"
    clitics = rf"{letter}{{1,12}}?(?=n['’]t\b)|n['’]t\b|(?<=\w)['’](?:[smd]|re|ve|ll)\b"
    special = (
        ""
        if split_letters
        else rf"https?://[!-~]*[A-Za-z0-9/]|(?<!\w)[@#][A-Za-z_]{letter}*|(?:[A-Z]\.){{2,}}|{clitics}|"
    )
    return re.compile(rf"[{HAN}]+|{special}{compound}|\S{mark}*")


def word_spans(text: str, chinese_words: bool, split_letters: bool = False, split_digits: bool = False) -> list[Span]:
    """Return the word offsets that the rules give, without a lexicon."""
    spans: list[Span] = []
    for match in _compile_word_pattern(split_letters, split_digits).finditer(text):
        parts = [match[0]]
        if re.match(f"[{HAN}]", match[0]):
            import rjieba

            parts = rjieba.cut(match[0]) if chinese_words else list(match[0])
        spans += pairwise(accumulate(map(len, parts), initial=match.start()))
    return spans


def _gold(examples: pa.Table) -> pa.ListArray:
    tags = examples["label"].combine_chunks()
    return with_beginnings(tags) if spell_entities(tags.flatten().unique().to_pylist()) else tags


class Tagging(Task):
    head = "TokenClassificationModel"

    @classmethod
    def learning(cls, model: ModelArtifact, examples: pa.Table, labels: list[str], length: int, setup: Setup) -> Self:
        tags = sorted(_gold(examples).flatten().unique().to_pylist())
        words = pc.list_flatten(examples["words"])
        conventions: dict[str, Any] = infer_word_conventions(words)
        lexicon = build_lexicon(words, partial(word_spans, **conventions))
        return cls(model, in_models_order(model, tags), length, replace(setup, lexicon=lexicon, **conventions))

    @property
    def headline(self) -> tuple[str, ...]:
        return ("f1", "precision", "recall") if spell_entities(self.labels) else ("accuracy",)

    @property
    def watched(self) -> str:
        """Where entities are rare, a model that finds none is more accurate than one that has begun to."""
        return "word_f1" if self.extras else "accuracy"

    @property
    def extras(self) -> dict[str, np.ndarray]:
        return {"outside": np.array([self.labels.index("O")])} if "O" in self.labels else {}

    def examples(self, texts: Sequence[Sequence[str]]) -> pa.Table:
        setup = self.setup
        segmenter = Segmenter(
            lambda text: word_spans(text, setup.chinese_words, setup.split_letters, setup.split_digits),
            frozenset(setup.lexicon.split()),
            is_character_level=setup.split_letters or setup.split_digits,
        )
        spans = [segmenter.find_word_spans(text) for (text,) in texts]
        words = [text[start:stop] for (text,), own in zip(texts, spans, strict=True) for start, stop in own]
        normalised = pc.utf8_normalize(pa.array(words, pa.string()), "NFC")
        return pa.table({"words": as_lists(normalised, np.array(list(map(len, spans)))), "spans": spans})

    def lay_out_some(self, examples: pa.Table) -> pa.Table:
        vocabulary, layout, lists = self.model.vocabulary, self.setup.layout, examples["words"].combine_chunks()
        words = lists.flatten()
        if vocabulary.kind == "bpe":  # its pieces hold the space before a word, which Chinese does not have
            words = pc.replace_substring_regex(words, f"^([^{HAN}])", r" \1")
        tokens = encode_some(vocabulary, words)
        bounds = tokens.offsets[lists.offsets.to_numpy() - lists.offsets[0].as_py()]
        room = np.full(len(lists), room_in(layout, self.length, is_pair=False))
        cut = windows(Spans.between(bounds[:-1], bounds[1:]), room, self.setup.overlap)
        rows = arrange(vocabulary, layout, tokens, [cut.spans])

        along = rows.source - np.repeat(cut.own.starts, rows.lengths)
        is_own = (along >= 0) & (along < np.repeat(cut.own.lengths, rows.lengths))
        read = is_own & np.isin(rows.source, tokens.offsets[:-1], kind="table")
        reads = np.diff(
            np.searchsorted(tokens.offsets[:-1], [cut.own.starts, cut.own.starts + cut.own.lengths]), axis=0
        )[0]
        return rows.table(read, cut.example, 0 * reads, reads=reads).filter(reads > 0)

    def labelled(self, examples: pa.Table, rows: pa.Table) -> pa.Table:
        return extended(rows, label=as_lists(ids_of(_gold(examples).flatten(), self.labels), rows["reads"].to_numpy()))

    def targets(self, rows: pa.Table) -> np.ndarray:
        return from_lists(rows["label"])[0].copy()

    def decode(self, examples: pa.Table, rows: pa.Table, logits: np.ndarray) -> dict[str, Any]:
        found, lengths = chances(logits), pc.list_value_length(examples["words"]).to_numpy()
        tags = pa.array(self.labels).take(found.argmax(1))
        return {"predicted": as_lists(tags, lengths), "confidence": as_lists(found.max(1), lengths)}

    def answer(self, texts: Sequence[str], row: dict[str, Any]) -> Prediction:
        (text,), spans, tags = texts, row["spans"], row["predicted"]
        data = {"text": text, "words": [text[start:stop] for start, stop in spans], "tags": tags}
        if not spell_entities(self.labels):
            return Prediction(" ".join(map("/".join, zip(data["words"], tags, strict=True))), data)
        data["entities"], line, done = [], "", 0
        for first, stop, kind in _entities_of(tags):
            start, end, confidence = spans[first][0], spans[stop - 1][1], min(row["confidence"][first:stop])
            entity = {"text": text[start:end], "type": kind, "start": start, "end": end, "confidence": confidence}
            data["entities"].append(entity)
            line, done = f"{line}{text[done:start]}[{text[start:end]}]({kind})", end
        return Prediction(line + text[done:], data)

    def check(self, examples: pa.Table) -> list[str]:
        unseen = unseen_in(_gold(examples).flatten(), self.labels)
        return [f"The model was not trained on the tags {listed(unseen)}, so it never gives them."] if unseen else []

    def truth(self, examples: pa.Table) -> pa.Table:
        return extended(examples, label=_gold(examples))

    def judge(self, decoded: pa.Table) -> pa.Table:
        decoded = self.truth(decoded)
        right, predicted, gold, right_words, words = self.terms(decoded).T
        is_spelt = spell_entities(self.labels)
        return extended(decoded, error=predicted + gold - 2 * right if is_spelt else words - right_words)

    def terms(self, judged: pa.Table) -> np.ndarray:
        """Right, predicted and true entities, then right words and all words."""
        tags, guesses = judged["label"].combine_chunks(), judged["predicted"].combine_chunks()
        gold, predicted, owners = Entities.of(tags), Entities.of(guesses), tags.value_parent_indices().to_numpy()
        is_right = pc.equal(tags.flatten(), guesses.flatten()).to_numpy(zero_copy_only=False)
        counted = gold.rows[gold.among(predicted)], predicted.rows, gold.rows, owners[is_right], owners
        return np.column_stack([np.bincount(rows, minlength=len(judged)) for rows in counted])

    def metrics(self, sums: np.ndarray) -> dict[str, np.ndarray]:
        right, predicted, gold, right_words, words = sums
        of_entities = {
            "f1": share(2 * right, predicted + gold),
            "precision": share(right, predicted),
            "recall": share(right, gold),
        }
        return (of_entities if spell_entities(self.labels) else {}) | {"accuracy": share(right_words, words)}

    def counts(self, judged: pa.Table) -> dict[str, int]:
        *_, gold, _, words = self.terms(judged).sum(0).tolist()
        return {"words": words} | ({"entities": gold} if spell_entities(self.labels) else {})

    def compute_majority_baseline(self, judged: pa.Table) -> dict[str, float]:
        return {"majority_accuracy": compute_majority_fraction(pc.list_flatten(judged["label"]))}

    def find_constant_label(self, judged: pa.Table) -> str | None:
        return find_only_label(pc.list_flatten(judged["predicted"]))

    def draw(self, figure: Figure, judged: pa.Table) -> None:
        gold, predicted = (ids_of(pc.list_flatten(judged[name]), self.labels) for name in ("label", "predicted"))
        draw_confusion(figure, gold, predicted, self.labels)

    @staticmethod
    def shown(row: dict[str, Any]) -> tuple[str, str, str]:
        """Only where the two differ."""
        sides = row["label"], row["predicted"]
        if spell_entities([*sides[0], *sides[1]]):
            gold, predicted = (set(_entities_of(tags)) for tags in sides)
        else:
            gold, predicted = ({(at, at + 1, tag) for at, tag in enumerate(tags)} for tags in sides)
        missed, wrong = (
            "\n".join(f"{' '.join(row['words'][first:stop])} ({kind})" for first, stop, kind in sorted(own))
            for own in (gold - predicted, predicted - gold)
        )
        return missed, wrong, row["text"]


def _entities_of(tags: list[str]) -> list[tuple[int, int, str]]:
    found = Entities.of(pa.array([tags], pa.list_(pa.string())))
    return list(zip(found.starts.tolist(), found.stops.tolist(), found.types.tolist(), strict=True))
