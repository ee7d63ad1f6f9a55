"""Prints and writes files for ``bench``, so that a closed pipe or failed write loses no results."""

import os
import sys
from pathlib import Path
from typing import TextIO


def say(text: str, stream: TextIO | None = None, end: str = "\n") -> None:
    """Prints, and goes on in silence once the reader has left, as ``head`` does."""
    stream = stream or sys.stdout
    try:
        print(text, end=end, file=stream, flush=True)
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())


class NewFile:
    """Creates a file that must not exist yet, and removes it on exit unless a write succeeded."""

    def __init__(self, path: Path) -> None:
        try:
            path.touch(exist_ok=False)
        except OSError as error:
            raise ValueError(f"cannot create {path}: {error.strerror}") from error
        self._path, self._is_written = path, False

    def write(self, content: bytes) -> None:
        """Replaces the content by rename, so a failure keeps what was written before."""
        draft = self._path.with_name(f".fused-groupnorm-{os.getpid()}.draft")
        try:
            draft.write_bytes(content)
            draft.replace(self._path)
            self._is_written = True
        except OSError as error:
            kept = ". It keeps what was saved before" if self._is_written else ""
            raise ValueError(f"cannot write {self._path}: {error.strerror}{kept}") from error
        finally:
            draft.unlink(missing_ok=True)

    def __enter__(self) -> "NewFile":
        return self

    def __exit__(self, *_: object) -> None:
        if not self._is_written:
            self._path.unlink(missing_ok=True)
