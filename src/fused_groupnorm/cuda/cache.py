"""Compiled kernels on disk. It is disposable: any failure here only costs a compilation."""

import contextlib
import hashlib
import os
import tempfile
from pathlib import Path

_DIGEST_BYTES = hashlib.sha256().digest_size


def directory() -> Path | None:
    """Where entries live, or None if this user has no folder for them."""
    if chosen := os.environ.get("FUSED_GROUPNORM_CACHE_DIR"):
        return Path(chosen)
    base = os.environ.get("XDG_CACHE_HOME", "")
    if not os.path.isabs(base):
        base = os.path.expanduser("~/.cache")
    return Path(base, "fused-groupnorm") if os.path.isabs(base) else None


def read(key: str) -> bytes | None:
    """The entry, unless it is missing or damaged."""
    if (folder := directory()) is None:
        return None
    try:
        entry = (folder / key).read_bytes()
    except OSError:
        return None
    binary = entry[_DIGEST_BYTES:]
    return binary if entry[:_DIGEST_BYTES] == _digest(key, binary) else None


def write(key: str, binary: bytes) -> None:
    """Publishes by rename, so that a reader sees a whole entry or none."""
    if (folder := directory()) is None:
        return
    with contextlib.suppress(OSError):
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        descriptor, draft = tempfile.mkstemp(dir=folder, suffix=".draft")
        try:
            with os.fdopen(descriptor, "wb") as file:
                file.write(_digest(key, binary) + binary)
            os.replace(draft, folder / key)
        except OSError:
            os.unlink(draft)


def _digest(key: str, binary: bytes) -> bytes:
    return hashlib.sha256(key.encode() + binary).digest()
