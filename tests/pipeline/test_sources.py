import os
import sys

import pytest

from pipeline import sources
from pipeline.errors import UserError
from pipeline.folder import Folder
from pipeline.options import Files
from pipeline.sources import Sources

NAMES = ["d/a.txt", "d/b.csv", "d/e/c.txt", "d/e/f/g.txt", "d/.hidden.txt", "d/.git/x.txt", "odd [1].txt", "runs/o.txt"]


@pytest.fixture
def folder(tmp_path):
    root = tmp_path / "my [project]"
    for name in NAMES:
        put(root / name, name)
    return root


def put(path, text, modified=1_000_000):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)
    os.utime(path, (modified, modified))


def at(folder):
    return Sources(folder, folder / ".clozeline", Folder.at(folder / "runs"))


def digest(folder, path):
    return at(folder).digest(Files(path=path))


@pytest.mark.parametrize(
    ("path", "names"),
    [
        ("d/a.txt", ["d/a.txt"]),
        ("./d//a.txt", ["d/a.txt"]),
        ("d", NAMES[:4]),
        ("d/", NAMES[:4]),
        ("d/**", NAMES[:4]),
        (".", [*NAMES[:4], "odd [1].txt"]),
        ("d/*.txt", ["d/a.txt"]),
        ("d/[ab].???", NAMES[:2]),
        ("*/e/*.txt", ["d/e/c.txt"]),
        ("**/*.txt", ["d/a.txt", "d/e/c.txt", "d/e/f/g.txt", "odd [1].txt"]),
        ("d/**/**/g.txt", ["d/e/f/g.txt"]),
        ("d/.hidden.txt", ["d/.hidden.txt"]),
        ("odd [1].txt", ["odd [1].txt"]),
        ("../my [project]/d/*.csv", ["../my [project]/d/b.csv"]),
    ],
)
def test_a_path_matches_files_in_order_but_not_hidden_ones_or_the_store(folder, path, names):
    files = at(folder).files(Files(path=path))
    assert [file.name for file in files] == names
    for file in files:
        assert file.filesystem.open_input_file(file.path).read() == (folder / file.name).read_bytes()
        assert file.size == (folder / file.name).stat().st_size


def test_absolute_paths_and_uris_match_too(folder):
    assert (
        digest(folder, f"{folder}/d/*.txt") == digest(folder, f"{folder.as_uri()}/d/*.txt") == digest(folder, NAMES[0])
    )


@pytest.mark.parametrize(
    ("option", "message"),
    [
        ({"path": "d/z.txt"}, "d/z.txt matches no file"),
        ({"path": "d/a.txt/x*"}, "matches no file"),
        ({"path": "empty"}, "a folder with no file"),
        ({"path": "nope://x/y"}, "cannot read nope://x/y"),
        ({"path": "x", "package": "not_installed_here"}, "pip install not_installed_here"),
    ],
)
def test_nothing_to_read_is_the_users_error(folder, option, message):
    (folder / "empty").mkdir()
    with pytest.raises(UserError, match=message):
        at(folder).files(Files(**option))


def test_a_broken_link_in_a_folder_is_not_passed_over(folder):
    (folder / "d/link.txt").symlink_to("unmounted/part.txt")
    with pytest.raises(UserError, match=r"link\.txt"):
        at(folder).files(Files(path="d"))


def test_a_package_is_found_without_being_imported(folder, monkeypatch):
    put(folder / "site/shipper/__init__.py", "raise SystemExit")
    put(folder / "site/shipper/data/x.csv", "x")
    monkeypatch.syspath_prepend(folder / "site")
    for option in (Files(package="shipper", path="data/*.csv"), Files(package="shipper.data", path="x.csv")):
        assert [file.path for file in at(folder).files(option)] == [f"{folder}/site/shipper/data/x.csv"]
    assert "shipper" not in sys.modules


def test_content_order_and_extension_count_but_names_do_not(tmp_path):
    def of(place, files):
        for name, text in files.items():
            put(tmp_path / place / name, text)
        return digest(tmp_path, place)

    first = of("1", {"a.txt.gz": "x", "b.txt": "y"})
    assert of("2", {"m.v2.TXT.gz": "x", "n.1/o.txt": "y"}) == first
    assert of("3", {"a.txt.gz": "x", "b.txt": "z"}) != first
    assert of("4", {"c.txt.gz": "x", "b.txt": "y"}) != first
    assert of("5", {"a.csv.gz": "x", "b.txt": "y"}) != first
    assert of("6", {"a.txt.gz": "x", "b.csv": "y"}) != first


def test_only_changed_files_are_hashed_again_even_after_a_move(folder, monkeypatch):
    before = digest(folder, "d")
    hashed, real = [], sources.hash_files
    monkeypatch.setattr(sources, "hash_files", lambda system, files: hashed.extend(files) or real(system, files))
    folder = folder.rename(folder.with_name("moved"))
    assert (digest(folder, "d"), hashed) == (before, [])
    put(folder / "d/a.txt", "D/A.TXT", modified=2_000_000)
    assert digest(folder, "d") != before
    assert hashed == [(f"{folder}/d/a.txt", 7)]


def test_an_edit_within_one_tick_of_the_clock_is_seen(folder):
    path = folder / "new.txt"
    path.write_text("one")
    stamp = path.stat().st_mtime_ns
    before = digest(folder, "new.txt")
    path.write_text("two")
    os.utime(path, ns=(stamp, stamp))
    assert digest(folder, "new.txt") != before


def test_edit_that_keeps_size_and_modification_time_changes_the_digest(folder):
    before = digest(folder, "d")
    put(folder / "d/a.txt", "D/A.TXT")
    assert digest(folder, "d") != before


def test_such_an_edit_during_a_run_is_refused_but_chmod_is_not(folder):
    run_sources = at(folder)
    option = Files(path="d")
    run_sources.digest(option)
    (folder / "d/a.txt").chmod(0o600)
    run_sources.check_unchanged(option)
    put(folder / "d/a.txt", "D/A.TXT")
    with pytest.raises(UserError, match=r"d/a\.txt changed during the run"):
        run_sources.check_unchanged(option)
