"""python -m benchmarks.senses benchmarks/words.yaml: whether ELMo's vector for a word follows its sense.

The sentences are model-written and model-labelled, three for each sense.
"""

import sys
from pathlib import Path

import numpy as np

from pipeline.found import find
from pipeline.spec import load_spec
from stages.tasks.answering import answer

SENTENCES = {
    "bank": (
        "The bank raised its rates.|She borrowed money from a bank in London.|Shares of the central bank fell.",
        "It lies on the east bank of the river.|Reeds grow along each bank near the sea.|They swam to the far bank.",
    ),
    "play": (
        "The children play outside all day.|He will play for the national team.|Most clubs play on Sundays.",
        "His first play opened in Paris.|Critics praised the play and its actors.|It is based on a play by Ibsen.",
    ),
    "left": (
        "She left the company in May.|The army left after the war.|Many families had left by winter.",
        "He broke his left arm.|The door is on the left.|Her left eye was injured.",
    ),
    "rock": (
        "The band plays rock and blues.|He is an American rock singer.|Their album mixes pop with rock.",
        "The cave is cut into solid rock.|This volcanic rock contains iron.|Water wears the rock away.",
    ),
    "spring": (
        "The trees flower in spring.|They married in the spring of that year.|Last spring was very cold.",
        "Water flows from a spring nearby.|The hot spring feeds the lake.|A natural spring supplies the village.",
    ),
    "state": (
        "Texas is a large state in the south.|She was governor of the state.|Each state elects two senators.",
        "The rules state that nobody may enter.|Witnesses state otherwise.|He did not state his reasons.",
    ),
}


def cosines(spec_file: str, layer: int) -> np.ndarray:
    """[words, 6, 6], between the uses of each word."""
    model, vectors = find(load_spec(Path(spec_file)), "elmo", allow_stale=False).attempt.output, []
    for word, lines in SENTENCES.items():
        answers = answer(model, [text for line in lines for text in line.split("|")], {"layer": layer})
        vectors.append([each.data["vectors"][each.data["words"].index(word)] for each in answers])
    units = np.array(vectors) / np.linalg.norm(vectors, axis=2, keepdims=True)
    return units @ units.transpose(0, 2, 1)


if __name__ == "__main__":
    senses, is_another_use = np.arange(6) // 3, ~np.eye(6, dtype=bool)
    is_same = senses[:, None] == senses
    for layer in range(3):
        found = cosines(sys.argv[1], layer)
        same, other = found[:, is_same & is_another_use].mean(1), found[:, ~is_same].mean(1)
        closer = f"closer for {np.sum(same > other + 1e-3)} of {len(found)} words"
        print(f"layer {layer}: same sense {same.mean():.2f}, other sense {other.mean():.2f}; {closer}")
