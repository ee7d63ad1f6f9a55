"""The kernel cache on disk."""

import os
import stat

import pytest
import torch

from fused_groupnorm.__main__ import main
from fused_groupnorm.jit import cache, compiler
from fused_groupnorm.norm.launching.parameters import LIBRARY
from fused_groupnorm.norm.launching.variant import SumRowsVariant
from fused_groupnorm.norm.planner.problem import ABSENT, FLOAT, HALF


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    folder = tmp_path / "kernel caché"
    monkeypatch.setenv("FUSED_GROUPNORM_CACHE_DIR", str(folder))
    return folder


def test_entries_are_private_and_whole(folder):
    cache.write("key", b"code")
    assert cache.read("key") == b"code"
    assert [path.name for path in folder.iterdir()] == ["key"]
    assert not any(stat.S_IMODE(path.stat().st_mode) & 0o77 for path in (folder, folder / "key"))


@pytest.mark.parametrize("damage", [lambda b: b"", lambda b: b[:-1], lambda b: b[:-1] + b"?"])
def test_damaged_entry_is_a_miss(folder, damage):
    cache.write("key", b"code")
    (folder / "key").write_bytes(damage((folder / "key").read_bytes()))
    assert cache.read("key") is None


def test_unusable_folder_is_a_miss(folder):
    folder.write_text("a file")
    cache.write("key", b"code")
    assert cache.read("key") is None
    assert folder.read_text() == "a file"


@pytest.mark.parametrize("name", ["", "key"], ids=["folder", "entry"])
@pytest.mark.parametrize("exposure", ["group", "world", "owner"])
def test_code_that_another_user_could_have_written_is_not_loaded(folder, name, exposure):
    cache.write("key", b"code")
    path = folder / name
    if exposure != "owner":
        path.chmod(path.stat().st_mode | (stat.S_IWGRP if exposure == "group" else stat.S_IWOTH))
    elif os.geteuid() == 0:
        os.chown(path, 12345, -1)
    else:
        pytest.skip("only root can give a file away")
    assert cache.read("key") is None
    cache.write("key", b"new code")  # replaces an entry, but stays out of such a folder
    assert cache.read("key") == (b"new code" if name else None)
    assert (folder / "key").read_bytes().endswith(b"new code") == bool(name)


def test_doctor_says_why_a_folder_is_not_used(folder, capsys):
    folder.mkdir()
    folder.chmod(0o777)
    assert main(["doctor"]) == 0
    assert "writable by nobody else" in capsys.readouterr().out


def test_pipe_in_place_of_an_entry_does_not_block(folder):
    folder.mkdir(mode=0o700)
    os.mkfifo(folder / "key", 0o600)
    assert cache.read("key") is None


def test_only_abandoned_drafts_are_removed(folder):
    folder.mkdir(mode=0o700)
    for name in ("old.kernel-draft", "letter.draft", "live.kernel-draft"):
        (folder / name).touch()
        os.utime(folder / name, None if name.startswith("live") else (0, 0))
    cache.write("key", b"code")
    assert {path.name for path in folder.iterdir()} == {"key", "letter.draft", "live.kernel-draft"}


def test_never_defaults_to_a_shared_folder(monkeypatch, tmp_path):
    monkeypatch.delenv("FUSED_GROUPNORM_CACHE_DIR")
    tmp_path.chmod(0o1777)
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    assert cache.directory() is None


def test_default_folder(monkeypatch, tmp_path):
    monkeypatch.delenv("FUSED_GROUPNORM_CACHE_DIR")
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("XDG_CACHE_HOME", "relative")
    assert cache.directory() == tmp_path / ".cache" / "fused-groupnorm"
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    assert cache.directory() == tmp_path / "fused-groupnorm"


@pytest.mark.skipif(torch.version.cuda is None, reason="a CPU build of PyTorch brings no NVRTC")
def test_compiles_again_only_when_an_ingredient_changes(folder, monkeypatch):
    compilations, compile_source = [], compiler.compile_source
    monkeypatch.setattr(
        compiler, "compile_source", lambda *a: compilations.append(a) or compile_source(*a)
    )
    variant = SumRowsVariant(FLOAT, (FLOAT, ABSENT, ABSENT))
    assert compiler.binary_for(variant, 80) == compiler.binary_for(variant, 80)
    assert len(compilations) == 1

    compiler.binary_for(variant, 86)
    compiler.binary_for(variant._replace(families=(HALF, ABSENT, ABSENT)), 80)
    edited = {name: text + "\n" for name, text in LIBRARY.headers.items()}
    monkeypatch.setitem(vars(LIBRARY), "headers", edited)
    compiler.binary_for(variant, 80)
    monkeypatch.setattr(compiler, "nvrtc_version", lambda: (99, 0))
    compiler.binary_for(variant, 80)
    assert len(compilations) == len(list(folder.iterdir())) == 5
