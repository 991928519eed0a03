"""Where files that outlive a run are kept, and how any file is written."""

import os
import uuid
from pathlib import Path

import platformdirs


def cache_folder(name: str) -> Path:
    folder = platformdirs.user_cache_path("tflgpu") / name
    folder.mkdir(parents=True, exist_ok=True)
    return folder


def write_atomically(path: Path, content: bytes) -> None:
    """Readers see the old file or the whole new one. Parquet readers skip names that start with a dot."""
    partial = path.with_name(f".{uuid.uuid4().hex}.partial")
    try:
        with partial.open("wb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
