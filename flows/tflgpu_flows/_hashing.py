"""Files by their content."""

import hashlib
from pathlib import Path


def file_sha256(path: Path) -> str | None:
    """None unless it is a readable, regular file: a pipe would block."""
    try:
        if not path.is_file():
            return None
        with path.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()
    except OSError:
        return None
