"""Compiled kernels on disk. It is disposable: any failure here only costs a compilation.

Entries are executable code, so nothing is used that another user could have written.
"""

import contextlib
import hashlib
import os
import stat
import sys
import tempfile
import time
from pathlib import Path

_DIGEST_BYTES = hashlib.sha256().digest_size
_DRAFT_SUFFIX = ".kernel-draft"
_ABANDONED_SECONDS = 3600  # a live writer needs milliseconds


def directory() -> Path | None:
    """Where entries live, or None if this user has no folder of their own for them."""
    if chosen := os.environ.get("FUSED_GROUPNORM_CACHE_DIR"):
        return Path(os.path.expanduser(chosen))
    base = os.environ.get("XDG_CACHE_HOME", "")
    if os.path.isabs(base) and not _is_shared(base):
        return Path(base, "fused-groupnorm")
    home = os.path.expanduser("~")
    # Containers often name a home that does not exist, or the temporary folder.
    if os.path.isabs(home) and os.path.isdir(home) and not _is_shared(home):
        return Path(home, ".cache", "fused-groupnorm")
    return None


def is_private(status: os.stat_result) -> bool:
    """Whether this user owns the file or folder, and nobody else may write to it."""
    if sys.platform == "win32":  # os.stat does not show Windows' access lists
        return True
    return status.st_uid == os.geteuid() and not status.st_mode & (stat.S_IWGRP | stat.S_IWOTH)


def read(key: str) -> bytes | None:
    """Returns the cached bytes, or None if the entry is missing, damaged or not private."""
    if (folder := directory()) is None:
        return None
    try:
        if not is_private(folder.stat()) or not (folder / key).is_file():  # a pipe would block
            return None
        with open(folder / key, "rb") as file:
            # Checks the open file, since the path could be made to name another one meanwhile.
            entry = file.read() if is_private(os.fstat(file.fileno())) else b""
    except OSError:
        return None
    binary = entry[_DIGEST_BYTES:]
    return binary if entry[:_DIGEST_BYTES] == _digest(key, binary) else None


def write(key: str, binary: bytes) -> None:
    """Stores an entry if it can, by a rename, so that a reader sees all of it or none."""
    if (folder := directory()) is None:
        return
    with contextlib.suppress(OSError):
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        if not is_private(folder.stat()):
            return
        _remove_abandoned_drafts(folder)
        descriptor, draft = tempfile.mkstemp(dir=folder, suffix=_DRAFT_SUFFIX)
        try:
            with os.fdopen(descriptor, "wb") as file:
                file.write(_digest(key, binary) + binary)
            os.replace(draft, folder / key)
        except BaseException:
            os.unlink(draft)
            raise


def _remove_abandoned_drafts(folder: Path) -> None:
    for draft in folder.glob(f"*{_DRAFT_SUFFIX}"):
        with contextlib.suppress(OSError):  # its writer, or another cleaner, may be quicker
            if time.time() - draft.stat().st_mtime > _ABANDONED_SECONDS:
                draft.unlink()


def _is_shared(folder: str) -> bool:
    try:
        return sys.platform != "win32" and bool(os.stat(folder).st_mode & stat.S_IWOTH)
    except OSError:
        return False


def _digest(key: str, binary: bytes) -> bytes:
    return hashlib.sha256(key.encode() + binary).digest()
