"""Extractive question answering: the span of a passage that answers a question, or none."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import chain
from typing import TYPE_CHECKING, Any, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from pipeline.errors import UserError
from pipeline.stage import Prediction
from stages.corpus.buffers import offsets_of
from stages.tasks.inputs import arrange, encode_some, room_in, windows
from stages.tasks.labels import find_only_label
from stages.tasks.squad import is_chinese, score_answer
from stages.tasks.task import Setup, Task, extended, share
from stages.tokenization.arrays import sizes_of
from stages.tokenization.encoding import Tokens, encode
from stages.tokenization.spans import Spans, as_lists, from_lists, padded

if TYPE_CHECKING:
    from matplotlib.figure import Figure

    from stages.model_io.artifact import ModelArtifact

NOWHERE = -1
"""The characters of the read token that stands for no answer."""
CONTEXT_SHOWN = 120
ANSWER_LENGTH = 30
"""BERT's limit, in tokens. It suits English; Chinese takes a token or more for each character."""


class QuestionAnswering(Task):
    head = "QuestionAnsweringModel"
    watched = "loss"  # most windows may hold no answer, and accuracy would then favour a model that never gives one
    shares = ("exact_match",)
    headline = ("f1", "exact_match")
    texts = ("question", "text")
    outputs = 2

    @classmethod
    def of(cls, model: ModelArtifact) -> Self:
        """`transformers` names a reader's two outputs, which are no labels."""
        return replace(super().of(model), labels=[])

    @classmethod
    def learning(cls, model: ModelArtifact, examples: pa.Table, labels: list[str], length: int, setup: Setup) -> Self:
        if model.vocabulary.kind == "word":
            raise UserError("an answer is often a rare word, so `qa` needs a model with a subword vocabulary")
        answers = pc.struct_field(pc.list_flatten(examples["answers"]), "text").combine_chunks()
        sizes = np.diff(encode(model.vocabulary, answers).offsets) if len(answers) else np.zeros(1)
        longest = setup.answer_length or max(ANSWER_LENGTH, int(np.quantile(sizes, 0.999, method="higher")))
        return cls(model, [], length, replace(setup, abstains=_some_lack_answers(examples), answer_length=longest))

    def suited_to(self, examples: pa.Table) -> Self:
        """The gold answers must not decide `abstains`, because `predict` has none."""
        return self

    def lay_out_some(self, examples: pa.Table) -> pa.Table:
        """`first` and `last` are the characters of each read token, in its passage."""
        vocabulary, layout = self.model.vocabulary, self.setup.layout
        passages = examples["text"].combine_chunks().dictionary_encode()
        encodings = vocabulary.tokenizer.encode_batch(passages.dictionary.to_pylist(), add_special_tokens=False)
        ids = [encoding.ids for encoding in encodings]
        characters = np.fromiter(chain.from_iterable(chain.from_iterable(each.offsets for each in encodings)), np.int32)
        bounds, which = offsets_of(sizes_of(ids)), passages.indices.to_numpy()
        asked = encode_some(vocabulary, examples["question"])
        tokens = Tokens(
            np.append(np.fromiter(chain.from_iterable(ids), vocabulary.dtype), asked.ids), bounds, None, None
        )

        room, whole = room_in(layout, self.length, is_pair=True), np.diff(asked.offsets)
        kept = np.minimum(whole, np.maximum(room // 2, room - np.diff(bounds)[which].clip(1)))
        cut = windows(Spans.between(bounds[which], bounds[which + 1]), room - kept, self.setup.overlap)
        sides = [[Spans(bounds[-1] + asked.offsets[cut.example], kept[cut.example])], [cut.spans]]
        rows = arrange(vocabulary, layout, tokens, *(sides[::-1] if layout == "xlnet" else sides))

        is_passage = rows.source < bounds[-1]
        read = is_passage | rows.marking(rows.lengths - 1 if layout == "xlnet" else 0 * rows.lengths)
        places = np.append(characters, np.full(2, NOWHERE, np.int32)).reshape(-1, 2)[
            np.where(is_passage, rows.source, -1)[read]
        ]
        first, last = (as_lists(np.ascontiguousarray(column), cut.spans.lengths + 1) for column in places.T)
        truncated = (whole - kept)[cut.example] * (np.diff(cut.example, prepend=-1) > 0)
        return rows.table(read, cut.example, truncated, first=first, last=last)

    def labelled(self, examples: pa.Table, rows: pa.Table) -> pa.Table:
        """A window that does not hold the whole of the first answer is labelled as having none."""
        spans = np.array([_span(answers) for answers in examples["answers"].to_pylist()])[rows["example"].to_numpy()]
        (first, lengths), (last, _) = from_lists(rows["first"]), from_lists(rows["last"])
        begins, owner = lengths.cumsum() - lengths, np.repeat(np.arange(len(rows)), lengths)
        along = np.arange(len(first)) - begins[owner]
        touches = (last > spans[owner, 0]) & (first < spans[owner, 1])
        start = np.minimum.reduceat(np.where(touches, along, len(first)), begins)
        end = np.maximum.reduceat(np.where(touches, along, -1), begins)

        # A window holds it all if it reaches as far into the answer, both ways, as any window of the example does.
        example, is_whole = rows["example"].to_numpy(), end >= 0
        for reach in (np.where(touches, last, 0), np.where(touches, 2**31 - 1 - first.clip(0), 0)):
            own, furthest = np.maximum.reduceat(reach, begins), np.zeros(len(examples), np.int64)
            np.maximum.at(furthest, example, own)
            is_whole &= own == furthest[example]
        labels = np.where(is_whole, [start, end], along[first == NOWHERE]).T
        has_lost = np.bincount(example, is_whole)[example] == 0
        # An answer that no window holds would be taught as no answer.
        return extended(rows, label=as_lists(labels.ravel(), np.full(len(rows), 2))).filter(
            ~has_lost | (spans[:, 0] == NOWHERE)
        )

    def targets(self, rows: pa.Table) -> np.ndarray:
        return padded(rows["label"])[0]

    def decode(self, examples: pa.Table, rows: pa.Table, logits: np.ndarray) -> dict[str, Any]:
        """The span with the highest sum of logits in any window, unless no answer is higher in all of them."""
        (first, lengths), (last, _) = from_lists(rows["first"]), from_lists(rows["last"])
        begins, window = lengths.cumsum() - lengths, np.repeat(np.arange(len(rows)), lengths)
        is_null, example = first == NOWHERE, rows["example"].to_numpy()
        opening, closing = np.where(is_null[:, None], -np.inf, logits).T
        best, ends = np.full(len(first), -np.inf), np.arange(len(first))  # of the spans from each token
        for width in range(min(self.setup.answer_length or ANSWER_LENGTH, len(first))):
            starts = np.flatnonzero(window[width:] == window[: len(window) - width])
            scores = opening[starts] + closing[starts + width]
            better = scores > best[starts]
            best[starts[better]], ends[starts[better]] = scores[better], starts[better] + width

        start = _first_of_each(-best, example[window])
        null = np.flatnonzero(is_null)[_first_of_each(logits[is_null].sum(1), example)]
        abstains = np.isinf(best[start]) | ((self.setup.abstains is not False) & (logits[null].sum(1) > best[start]))
        start, end = np.where(abstains, null, [start, ends[start]])
        totals = np.logaddexp.reduceat(logits, begins).sum(1)

        answers, places = [], []
        for text, begin, stop in zip(examples["text"].to_pylist(), first[start], last[end], strict=True):
            answers.append(text[begin:stop].strip())
            places.append(text.index(answers[-1], begin) if answers[-1] else None)
        confidence = np.exp(logits[start, 0] + logits[end, 1] - totals[window[start]])
        return {"predicted": answers, "start": pa.array(places, pa.int32()), "confidence": confidence}

    def answer(self, texts: Sequence[str], row: dict[str, Any]) -> Prediction:
        found = {"answer": row["predicted"], "start": row["start"], "confidence": row["confidence"]}
        line = f"{' '.join(row['predicted'].split()) or '(no answer)'}\t{row['confidence']:.3f}\t{texts[0]}"
        return Prediction(line, {"question": texts[0], "context": row["text"], **found})

    def check(self, examples: pa.Table) -> list[str]:
        if _some_lack_answers(examples) and self.setup.abstains is False:
            return ["The model was trained only on questions that have an answer, so it always gives one."]
        return []

    def judge(self, decoded: pa.Table) -> pa.Table:
        scores = [
            score_answer(row["predicted"], [answer["text"] for answer in row["answers"]], is_chinese(row["text"]))
            for row in decoded.select(["predicted", "answers", "text"]).to_pylist()
        ]
        exact, f1 = np.array(scores, float).T
        return extended(
            decoded, exact_match=exact, f1=f1, error=(1 - f1) * decoded["confidence"].to_numpy().clip(1e-30)
        )

    def terms(self, judged: pa.Table) -> np.ndarray:
        exact, f1 = judged["exact_match"].to_numpy(), judged["f1"].to_numpy()
        answerable = pc.list_value_length(judged["answers"]).to_numpy() > 0
        return np.column_stack([np.ones(len(f1)), exact, f1, answerable, f1 * answerable])

    def metrics(self, sums: np.ndarray) -> dict[str, np.ndarray]:
        rows, exact, f1, answerable, answerable_f1 = sums
        found = {"f1": f1 / rows, "exact_match": exact / rows}
        if np.allclose(answerable, rows):
            return found
        unanswerable = share(f1 - answerable_f1, rows - answerable)
        return found | {"answerable_f1": share(answerable_f1, answerable), "unanswerable_accuracy": unanswerable}

    def counts(self, judged: pa.Table) -> dict[str, int]:
        return {"unanswerable_rows": int((pc.list_value_length(judged["answers"]).to_numpy() == 0).sum())}

    def compute_majority_baseline(self, judged: pa.Table) -> dict[str, float]:
        """A reader that always abstains scores 1 on each unanswerable question."""
        unanswerable_count = self.counts(judged)["unanswerable_rows"]
        return {"majority_f1": unanswerable_count / len(judged)} if unanswerable_count else {}

    def find_constant_label(self, judged: pa.Table) -> str | None:
        return "(no answer)" if find_only_label(judged["predicted"]) == "" else None

    def draw(self, figure: Figure, judged: pa.Table) -> None:
        f1 = judged["f1"].to_numpy()[np.argsort(-judged["confidence"].to_numpy(), kind="stable")]
        taken, axes = np.arange(1, len(f1) + 1), figure.subplots()
        axes.plot(taken / len(f1), f1.cumsum() / taken)
        axes.set(xlabel="share of the questions, most confident first", ylabel="F1", ylim=(0, 1.02))
        axes.set_title("F1 by confidence")
        axes.grid(alpha=0.3)

    @staticmethod
    def shown(row: dict[str, Any]) -> tuple[str, str, str]:
        gold = "\n".join(dict.fromkeys(answer["text"] for answer in row["answers"]))
        start = max(0, (row["answers"][0]["start"] if row["answers"] else row["start"] or 0) - CONTEXT_SHOWN)
        around = "…" * (start > 0) + row["text"][start : start + 2 * CONTEXT_SHOWN]
        predicted = f"{row['predicted'] or '(no answer)'} ({row['confidence']:.3f})"
        return gold or "(no answer)", predicted, f"{row['question']}\n{around}"


def _some_lack_answers(examples: pa.Table) -> bool:
    return pc.min(pc.list_value_length(examples["answers"])).as_py() == 0


def _span(answers: list[dict[str, Any]]) -> tuple[int, int]:
    if not answers:
        return NOWHERE, NOWHERE
    start, text = answers[0]["start"], answers[0]["text"]
    return start + len(text) - len(text.lstrip()), start + len(text.rstrip())


def _first_of_each(values: np.ndarray, groups: np.ndarray) -> np.ndarray:
    """The index of each group's lowest value. `groups` count up from 0."""
    return np.lexsort((values, groups))[np.flatnonzero(np.diff(groups, prepend=-1))]
