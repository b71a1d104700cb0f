"""Makes large imports quicker, and lets stages that run side by side import one at a time.

Python locks each module on its own. Two threads that enter a library at different modules, as `torch` and `torch.nn`,
can then each hold what the other needs, and one of them fails or sees a module half made.
"""

import gc
import importlib._bootstrap
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

_machinery: Any = importlib._bootstrap
_load = _machinery._find_and_load
_turn = threading.RLock()
_thread = threading.local()


def take_turns_importing() -> None:
    """From now on, for the calling thread."""
    _thread.takes_turns = True
    _machinery._find_and_load = _load_in_turn


def _load_in_turn(*arguments: Any) -> Any:
    with _turn if getattr(_thread, "takes_turns", False) else nullcontext():
        return _load(*arguments)


def collect_old_garbage_rarely() -> None:
    """Searching all the objects again and again takes a quarter of the time that torch and Ray need to import."""
    gc.set_threshold(2000, 10, 200)


@contextmanager
def as_if_missing(name: str) -> Iterator[None]:
    """For a library that imports `name` only because it is there."""
    is_hidden = sys.modules.setdefault(name, None) is None  # type: ignore[arg-type]
    try:
        yield
    finally:
        if is_hidden:
            del sys.modules[name]
