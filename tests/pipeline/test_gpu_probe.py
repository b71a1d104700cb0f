import sysconfig

from pipeline.gpu_probe import probe_c_compiler


def test_missing_compiler_is_reported(monkeypatch, tmp_path):
    monkeypatch.delenv("CC", raising=False)
    monkeypatch.setenv("PATH", str(tmp_path))
    assert probe_c_compiler() == "CC is not set, and neither gcc nor clang is on PATH"


def test_cc_that_does_not_exist_is_reported(monkeypatch, tmp_path):
    monkeypatch.setenv("CC", str(tmp_path / "cc"))
    assert probe_c_compiler() == f"cannot run {tmp_path}/cc: No such file or directory"


def test_missing_python_headers_are_reported(monkeypatch, tmp_path):
    monkeypatch.setattr(sysconfig, "get_path", lambda name: tmp_path)
    assert "Python.h" in probe_c_compiler()
