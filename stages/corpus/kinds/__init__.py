"""What a dataset holds for each task. A new task is a file here and a line in `KINDS`."""

from stages.corpus.kinds.analogy import Analogy
from stages.corpus.kinds.classification import Classification
from stages.corpus.kinds.kind import Kind
from stages.corpus.kinds.qa import Questions
from stages.corpus.kinds.regression import Regression, Similarity
from stages.corpus.kinds.tagging import Tagging
from stages.corpus.kinds.translation import Translation

KINDS: dict[str, type[Kind]] = {
    "classification": Classification,
    "regression": Regression,
    "tagging": Tagging,
    "qa": Questions,
    "translation": Translation,
    "similarity": Similarity,
    "analogy": Analogy,
}
