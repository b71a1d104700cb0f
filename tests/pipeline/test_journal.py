import os
import pickle
from functools import partial
from pathlib import Path

import pytest

from pipeline.folder import Folder
from pipeline.journal import Journal
from pipeline.store import Store


def write(output, mark, number):
    output.write(f"deep/part-{number}", f"{mark} {number}".encode())
    return number


def write_by_path(output, mark, number):
    Path(output.path).mkdir(exist_ok=True)
    Path(output.path, f"part-{number}").write_text(mark)


def give_folder(output, mark, number):
    write(output, mark, number)
    return output


def attempt_at(store, function=write, mark="a", items=(0, 1, 2), sources="as they were", forced=False):
    """A new attempt, and which of its items it took from an earlier one."""
    attempt, earlier = store.begin("kind", "f" * 32, "dead", forced)
    bound, adopted = partial(function, attempt.output, mark), []
    for entry, item in zip(Journal(attempt, earlier, sources).entries(bound, items), items, strict=True):
        if (outcome := entry.adopt()) is None:
            entry.record(lambda item=item: pickle.dumps(bound(item)))
        else:
            adopted.append(pickle.loads(outcome))
    return attempt, adopted


@pytest.fixture
def store(tmp_path):
    return Store(Folder.at(tmp_path))


def test_finished_items_come_with_their_files_from_any_earlier_attempt(store):
    attempt_at(store, items=[0])
    second, _ = attempt_at(store, items=[0, 1])
    second.output.write("deep/part-7", b"of an item that did not finish")
    last, adopted = attempt_at(store)
    second.remove()
    assert adopted == [0, 1]
    assert {name: last.output.read(name) for name in last.output.sizes()} == {
        f"deep/part-{number}": f"a {number}".encode() for number in range(3)
    }


@pytest.mark.parametrize("change", [{"mark": "b"}, {"items": [3, 4, 5]}, {"sources": "touched"}, {"forced": True}])
def test_nothing_is_taken_from_different_work(store, change):
    attempt_at(store)
    assert attempt_at(store, **change)[1] == []


def test_an_item_with_a_damaged_file_or_marker_is_done_again(store):
    first, _ = attempt_at(store)
    first.output.write("deep/part-0", b"a")
    first.items.write(list(first.items.sizes())[1], b"")
    last, adopted = attempt_at(store)
    assert (adopted, last.output.read("deep/part-0")) == ([2], b"a 0")


def test_item_corrupted_with_the_same_size_and_time_is_done_again(store):
    first, _ = attempt_at(store)
    part = Path(first.output.path, "deep/part-0")
    status = part.stat()
    part.write_bytes(b"a 9")
    os.utime(part, ns=(status.st_atime_ns, status.st_mtime_ns))
    marker_name = list(first.items.sizes())[1]
    first.items.write(marker_name, first.items.read(marker_name).replace(pickle.dumps(1), pickle.dumps(9)))
    last, adopted = attempt_at(store)
    assert (adopted, last.output.read("deep/part-0")) == ([2], b"a 0")


@pytest.mark.parametrize("function", [write_by_path, give_folder])
def test_an_item_that_could_not_be_taken_over_whole_is_done_again(store, function):
    attempt_at(store, function)
    last, adopted = attempt_at(store, function)
    assert (adopted, len(last.output.sizes())) == ([], 3)
