"""The kernel cache on disk."""

import stat

import pytest
import torch

from fused_groupnorm.cuda import cache, compiler
from fused_groupnorm.cuda.problem import ABSENT, FLOAT, HALF
from fused_groupnorm.cuda.variant import SumRowsVariant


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
    variant = SumRowsVariant(FLOAT, FLOAT, ABSENT, ABSENT)
    assert compiler.binary_for(variant, 80) == compiler.binary_for(variant, 80)
    assert len(compilations) == 1

    compiler.binary_for(variant, 86)
    compiler.binary_for(variant._replace(affine=HALF), 80)
    edited = {name: text + "\n" for name, text in compiler.headers().items()}
    monkeypatch.setattr(compiler, "headers", lambda: edited)
    compiler.binary_for(variant, 80)
    monkeypatch.setattr(compiler, "nvrtc_version", lambda: (99, 0))
    compiler.binary_for(variant, 80)
    assert len(compilations) == len(list(folder.iterdir())) == 5
