"""Reads YAML and checks options, turning each library's errors into one plain message."""

import re
from collections.abc import Sequence
from typing import Any

from pydantic import BaseModel, ValidationError
from pydantic_core import ErrorDetails
from ruamel.yaml import YAML
from ruamel.yaml.constructor import DuplicateKeyError, SafeConstructor
from ruamel.yaml.error import MarkedYAMLError, YAMLError

from pipeline.errors import UserError, nearest
from pipeline.settings import groups_in


class _CoreSchema(SafeConstructor):
    """YAML 1.2 has no dates: `2024-01-01` is text."""


for _tag in ("timestamp", "value"):
    _CoreSchema.add_constructor(f"tag:yaml.org,2002:{_tag}", SafeConstructor.construct_yaml_str)


def read_yaml(text: str | bytes, origin: str) -> Any:
    yaml = YAML(typ="safe", pure=True)
    yaml.Constructor = _CoreSchema
    try:
        return _unshared(yaml.load(text))
    except MarkedYAMLError as error:
        problem = str(error.problem)
        if isinstance(error, DuplicateKeyError):
            problem = f"{problem.partition(' with value')[0]}; keep one of the two"
        elif "alias" in f"{error.context} {problem}":
            problem += "; put quotes around a value that starts with *"
        raise UserError(f"{origin}, line {error.problem_mark.line + 1}: {problem}") from error
    except YAMLError as error:
        raise UserError(f"{origin} is not YAML in UTF-8: {str(error).splitlines()[0]}") from error


def _unshared(value: Any) -> Any:
    """Aliases become copies, so that `--set` changes one place only."""
    if isinstance(value, dict):
        return {key: _unshared(member) for key, member in value.items()}
    return [_unshared(member) for member in value] if isinstance(value, list) else value


def read_assignment(text: str, flag: str) -> tuple[str, Any]:
    key, equals, value = text.partition("=")
    if not key or not equals:
        raise UserError(f"{flag} takes KEY=VALUE, not '{text}'")
    return key, read_yaml(value, f"{flag} {key}")


def validate[Model: BaseModel](model: type[Model], data: Any) -> Model:
    try:
        return model.model_validate(data)
    except ValidationError as error:
        raise UserError(_explain(model, data, error.errors())) from error


def _explain(model: type[BaseModel], data: Any, errors: list[ErrorDetails]) -> str:
    # A misspelt key comes first: it is the usual cause of a missing one.
    for error in errors:
        if error["type"] in ("extra_forbidden", "invalid_key"):
            *place, key = _place(error, data)
            if key not in (known := _keys_at(model, place)):
                return f"unknown key '{_dotted([*place, key])}'; {nearest(key, known)}"
    # Each branch of a union complains; the one that got furthest is what the user meant.
    error = max(errors, key=lambda error: (len(_place(error, data)), error["type"] == "value_error"))
    key = _dotted(_place(error, data))
    if error["type"] == "missing":
        return f"'{key}' is missing; add it"
    if error["type"] in ("value_error", "assertion_error"):
        return f"{key}: {error['ctx']['error']}".removeprefix(": ")
    if error["type"] == "literal_error" and (choices := re.findall(r"'([^']*)'", error["ctx"]["expected"])):
        return f"{key} cannot be {error['input']!r}; {nearest(error['input'], choices)}"
    wanted = "should be a mapping of options" if error["type"] == "model_type" else error["msg"].removeprefix("Input ")
    return f"{key} is {error['input']!r}: {wanted[0].lower()}{wanted[1:]}"


def _place(error: ErrorDetails, data: Any) -> list[Any]:
    """The error's location in the user's own keys, without the names that pydantic gives to union branches."""
    place = []
    for step in error["loc"]:
        if (isinstance(data, dict) and step in data) or (isinstance(data, list) and step in range(len(data))):
            place.append(step)
            data = data[step]  # type: ignore[index]
    if error["type"] in ("missing", "extra_forbidden") and place[-1:] != [error["loc"][-1]]:
        place.append(error["loc"][-1])
    return place


def _keys_at(model: type[BaseModel], place: Sequence[Any]) -> set[str]:
    groups = {model}
    for step in place:
        if fields := [field for group in groups for key, field in _fields(group).items() if key == step]:
            groups = {group for field in fields for group in groups_in(field.annotation)}
    return {key for group in groups for key in _fields(group)}


def _fields(group: type[BaseModel]) -> dict[str, Any]:
    return {field.alias or name: field for name, field in group.model_fields.items()}


def _dotted(place: Sequence[Any]) -> str:
    return ".".join(map(str, place))
