"""The option values that a stage ran with, for its manifest and MLflow."""

from collections.abc import Mapping
from typing import Any

from pydantic_core import to_jsonable_python

from pipeline.recipe import Recipe

UNSET_DEFAULTS: tuple[Any, ...] = (None, [], {})


def collect_parameters(recipe: Recipe, resolved: Mapping[str, Any]) -> dict[str, Any]:
    """Return the options by dotted key, overridden by `resolved`.

    It omits the options that are unset, and those that `resolved` maps to None.
    """
    defaults = {key: value for key, value in recipe.defaults.items() if value not in UNSET_DEFAULTS}
    values = defaults | recipe.options | to_jsonable_python(dict(resolved))
    omitted_keys = {key for key, value in resolved.items() if value is None}
    return {key: value for key, value in values.items() if key not in omitted_keys and not key.endswith(".")}
