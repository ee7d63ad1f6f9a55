"""Keeps what the tests compile from one run to the next, under a hash of what it is made from."""

import hashlib
import os
import re
import tempfile
from pathlib import Path

FOLDER = Path(__file__).parent / "__pycache__" / "built"


def cached(sources, options, make):
    """The path of a file. If it is not there yet, `make(folder)` writes it and returns its path."""
    code = {name: re.sub("//.*", "", text).split() for name, text in sources.items()}
    path = FOLDER / hashlib.sha256(repr((code, options)).encode()).hexdigest()[:24]
    if not path.exists():
        FOLDER.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=FOLDER) as folder:
            os.replace(make(Path(folder)), path)
    return path
