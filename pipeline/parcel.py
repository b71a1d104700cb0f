"""Carries a stage's function to a worker, and its outcome or error back."""

import pickle
import traceback
from collections.abc import Callable
from typing import Any

import ray
from ray import cloudpickle

from pipeline import news, registry
from pipeline.errors import WorkerError, as_user_error
from pipeline.imports import collect_old_garbage_rarely
from pipeline.project_modules import register_modules, registered_modules


def pack(function: Callable) -> bytes:
    """With the source of custom stages and of their project modules, which are on no worker's import path."""
    return pickle.dumps((registered_modules, registry.user_modules, cloudpickle.dumps(function)))


def unpack(parcel: bytes) -> Callable:
    imported_modules, stage_modules, function = pickle.loads(parcel)
    register_modules(imported_modules)
    registry.load_modules(stage_modules)
    return pickle.loads(function)


def call(work: Callable[[], Any]) -> Any:
    """In a worker."""
    collect_old_garbage_rarely()
    try:
        return work()
    except (Exception, SystemExit) as error:
        raise as_user_error(error) or WorkerError(traceback.format_exc()) from None
    finally:
        while news.in_flight:
            ray.wait([news.in_flight.popitem()[1]])
