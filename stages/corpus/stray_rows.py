"""Finds the rows of a labelled table that are not examples: totals, and rows whose label is a placeholder."""

from collections.abc import Collection, Mapping

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from stages.corpus.buffers import encoded, join_texts, to_numpy

SUMMARY_CAPTIONS = (
    "(grand |sub-? ?)?totals?|sum|count|average|mean|gesamt|summe|totaal|totale|итого|[合总總小共][计計]|平均值?"
)
SUMMARY_TEXT = rf"(?i)^\s*({SUMMARY_CAPTIONS})?[\s:：]*$"
"""An empty text matches too, since the caption may be in another column."""
PLACEHOLDER_LABELS = ("-", "--", "–", "—", "?", "#N/A")
MIN_EXAMPLES = 5
"""With fewer other rows, an unusual label is no evidence."""


def find_summary_rows(rows: pa.RecordBatch, values: np.ndarray) -> np.ndarray:
    """Return a mask of the rows that total or average the others. `values` are the labels, NaN if not numbers.

    Such a row has a caption such as "Total" or is the last, and its value cannot be an example's.
    """
    texts = join_texts([rows[name] for name in ("text", "text_pair") if name in rows.schema.names])
    is_candidate = to_numpy(pc.match_substring_regex(texts, SUMMARY_TEXT)) & ~np.isnan(values)
    is_summary = np.zeros(len(rows), bool)
    if len(rows) - is_candidate.sum() < MIN_EXAMPLES:
        return is_summary
    examples = values[~is_candidate & ~np.isnan(values)]
    if not len(examples):  # the classes are names, so a number is not one
        return is_candidate
    is_mean = np.isclose(values, examples.mean(), rtol=5e-3) & ~np.isin(values, examples)
    is_last = np.arange(len(rows)) >= len(rows) - is_candidate.sum()
    is_summary = is_candidate & (_is_outlier(values, examples) | (is_mean & is_last))
    if not is_candidate[-1] and len(examples) > MIN_EXAMPLES and np.isclose(values[-1], examples[:-1].sum()):
        is_summary[-1] = _is_outlier(values[-1:], examples[:-1])[0]
    return is_summary


def _is_outlier(values: np.ndarray, examples: np.ndarray) -> np.ndarray:
    """Return whether each value is further from the range of `examples` than that range is wide."""
    width = np.ptp(examples) or 1
    return (values > examples.max() + width) | (values < examples.min() - width)


def find_placeholder_rows(labels: Mapping[str, pa.Array], class_names: Collection[str]) -> dict[str, np.ndarray]:
    """Return for each split a mask of the rows whose label means "no label", as SNLI's "-" does.

    A symbol is a class if it is in `class_names`, or beside other symbols ("+" and "-") or only one other class.
    """
    distinct = {label for column in labels.values() for label in column.unique().to_pylist() if label}
    placeholders = distinct & set(PLACEHOLDER_LABELS) - set(class_names)
    classes = distinct - placeholders
    if len(classes) < 2 or not all(any(map(str.isalnum, name)) for name in classes):
        placeholders.clear()
    return {split: to_numpy(pc.is_in(column, encoded(sorted(placeholders)))) for split, column in labels.items()}
