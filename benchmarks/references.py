"""Scores of `published.yaml`, worked out again by `transformers`, `seqeval` and `torchmetrics`.

python -m benchmarks.references benchmarks/published.yaml ner|gpt2|squad
"""

import gzip
import math
import sys
from pathlib import Path

import pyarrow.parquet as pq
import torch
import transformers

from pipeline.folder import Folder
from pipeline.found import find
from pipeline.spec import Spec, load_spec
from stages.tasks.answering import answer
from stages.tasks.squad import score_answer

BATCH = 16


def _stored(spec: Spec, stage: str) -> str:
    return find(spec, stage, allow_stale=False).attempt.output.path


def ner(spec: Spec) -> dict[str, float]:
    from seqeval.metrics import f1_score

    name = "dslim/bert-base-NER"
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    model = transformers.AutoModelForTokenClassification.from_pretrained(name)
    blocks = gzip.decompress((spec.folder / "data/conll2003/eng.testb.gz").read_bytes()).decode().strip().split("\n\n")
    sentences = sorted(
        ([line.split() for line in block.splitlines()] for block in blocks if "DOCSTART" not in block), key=len
    )
    predicted = []
    for start in range(0, len(sentences), BATCH):
        words = [[line[0] for line in sentence] for sentence in sentences[start : start + BATCH]]
        inputs = tokenizer(words, is_split_into_words=True, padding=True, return_tensors="pt")
        for row, best in enumerate(model(**inputs).logits.argmax(2).tolist()):
            firsts = map(inputs.word_ids(row).index, range(len(words[row])))
            predicted.append([model.config.id2label[best[first]] for first in firsts])
    return {"f1": f1_score([[line[-1] for line in sentence] for sentence in sentences], predicted)}


def gpt2(spec: Spec) -> dict[str, float]:
    """On the text as it was ingested, between two end tokens, in windows of 1,024 that do not overlap."""
    name = "openai-community/gpt2"
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    model = transformers.AutoModelForCausalLM.from_pretrained(name)
    (sentences,) = pq.read_table(f"{_stored(spec, 'wikitext')}/train")["sentences"].to_pylist()
    ids, total = (
        torch.tensor([tokenizer.eos_token_id, *tokenizer.encode("".join(sentences)), tokenizer.eos_token_id]),
        0.0,
    )
    for inputs, labels in zip(ids[:-1].split(1024), ids[1:].split(1024), strict=True):
        total += torch.nn.functional.cross_entropy(model(inputs[None]).logits[0], labels, reduction="sum").item()
    return {"perplexity": math.exp(total / (len(ids) - 1))}


def squad(spec: Spec) -> dict[str, float]:
    """Our own answers, under another's copy of the official scorer."""
    from torchmetrics.functional.text import squad

    rows = pq.read_table(f"{_stored(spec, 'squad-score')}/predictions.parquet").to_pylist()
    answers = [{"id": row["id"], "answers": {"text": [one["text"] for one in row["answers"]] or [""]}} for row in rows]
    scores = squad([{"id": row["id"], "prediction_text": row["predicted"]} for row in rows], answers)
    return {name: score.item() / 100 for name, score in scores.items()}


def forced(spec: Spec) -> None:
    """F1 on the answerable questions when a reader may not abstain, which abstaining alone cannot raise."""
    rows = [row for row in pq.read_table(f"{_stored(spec, 'squad')}/test.parquet").to_pylist() if row["answers"]]
    for stage in ("squad-untuned", "squad-model"):
        asked = [(row["question"], row["text"]) for row in rows]
        found = answer(Folder.at(_stored(spec, stage)), asked, {"abstains": False})
        golds = ([one["text"] for one in row["answers"]] for row in rows)
        f1 = sum(score_answer(own.data["answer"], gold, False)[1] for own, gold in zip(found, golds, strict=True))
        print(f"{stage}, made to answer {len(rows)} answerable questions: f1 {f1 / len(rows):.3f}")


if __name__ == "__main__":
    spec, case = load_spec(Path(sys.argv[1])), sys.argv[2]
    ours = find(spec, f"{case}-score", allow_stale=False).attempt.manifest.metrics
    with torch.no_grad():
        for metric, theirs in {"ner": ner, "gpt2": gpt2, "squad": squad}[case](spec).items():
            print(f"{case} {metric}: ours {ours[metric]:.5f}, reference {theirs:.5f}")
    if case == "squad":
        forced(spec)
