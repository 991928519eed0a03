"""Finds files from paths and patterns as people write them."""

# ruff: noqa: PTH111, PTH112 - the methods of `Path` raise where they may not look.
import os
import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterator
from fnmatch import fnmatchcase
from pathlib import Path

from tflgpu_core._errors import UsageError
from tflgpu_flows._faults import closest
from tflgpu_flows._progress import announce

MODEL_SUFFIXES = (".tflite", ".task")
ARCHIVE_SUFFIXES = (".task", ".zip", ".tar.gz", ".tgz", ".tar")
_WITH_MEMBER = re.compile(rf"(.*?(?:{'|'.join(map(re.escape, ARCHIVE_SUFFIXES))}))[:!](.+)", re.IGNORECASE)
_MOST_TO_COMPARE = 200


def fold(text: str) -> str:
    """Without what Windows and macOS do not tell apart: letter case, and how accents are encoded."""
    return unicodedata.normalize("NFC", text).casefold()


def is_pattern(text: str) -> bool:
    """Brackets alone are more often part of a name."""
    return "*" in text or "?" in text


def matches(name: str, pattern: str) -> bool:
    """For names that are not on a disk. `*` crosses slashes, so `**/` adds only the case of no folder."""
    name, pattern = fold(name), fold(pattern)
    return name == pattern or fnmatchcase(name, pattern) or fnmatchcase(name, pattern.replace("**/", ""))


def names_a_model(name: str) -> bool:
    return name.lower().endswith(MODEL_SUFFIXES)


def names_an_archive(name: str) -> bool:
    return name.lower().endswith(ARCHIVE_SUFFIXES)


def stem(name: str) -> str:
    return name[: -len(".tar.gz")] if name.lower().endswith(".tar.gz") else Path(name).stem


def without_suffixes(member: str) -> str:
    """`face.task/models/mesh.tflite` gives `face/models/mesh`."""
    *folders, name = member.split("/")
    return "/".join([*(stem(each) if names_an_archive(each) else each for each in folders), stem(name)])


def split_member(path: Path) -> tuple[Path, str | None]:
    """`bundle.task:member.tflite`, unless a file has that very name."""
    found = _WITH_MEMBER.fullmatch(str(path))
    return (Path(found[1]), found[2]) if found and not os.path.lexists(path) else (path, None)


def locate(path: Path | str, base: Path = Path()) -> Path:
    """One spelling per file. A link keeps its own name, which is the model's."""
    path = base / os.path.expanduser(path)
    return Path(os.path.normpath(Path(os.path.realpath(path.parent), path.name)))


def walk(folder: Path) -> Iterator[tuple[Path, list[str]]]:
    """Each folder with its files, hidden ones apart. Links to folders are not followed, so none can loop."""
    for root, folders, files in os.walk(folder, onerror=lambda error: announce(f"Skipping: {error}")):
        folders[:] = [name for name in folders if not name.startswith(".")]
        yield Path(root), [name for name in files if not name.startswith(".")]


def models_in(folder: Path) -> list[Path]:
    found = sorted(root / name for root, names in walk(folder) for name in names if names_a_model(name))
    if not found:
        raise UsageError(f"there is no .tflite file or .task bundle under {folder}")
    return found


class Finder:
    """Reads the paths of zoo files, which may have been written on another system."""

    def __init__(self) -> None:
        self._listings: dict[Path, dict[str, list[str]]] = {}

    def file(self, text: str, base: Path) -> Path:
        """The path as written if that exists, and else the only one that differs in spelling alone."""
        if os.path.lexists(path := locate(text, base)):
            return path
        path = Path()
        for part in _anchored(text, base).parts:
            path = self._child(path, part)
        return locate(path)

    def glob(self, pattern: str, base: Path) -> list[Path]:
        """A pattern that ends in `*` takes models only; any other takes the files that it names."""
        rest = _anchored(pattern, Path())
        found, parts = [base], rest.parts
        for part in (*parts, "*") if parts[-1:] == ("**",) else parts:
            found = list(dict.fromkeys(match for folder in found for match in self._step(folder, part)))
        files = set()
        for path in found:
            if os.path.isdir(path):
                files |= {root / name for root, names in walk(path) for name in names if names_a_model(name)}
            elif names_a_model(path.name) or not pattern.endswith("*"):
                files.add(path)
        return sorted({locate(path) for path in files})

    def advice(self, missing: Path) -> str:
        """Names what resembles the first part of the path that does not exist."""
        while not os.path.lexists(missing.parent):
            missing = missing.parent
        listing = self._listing(missing.parent)
        if len(listing) <= _MOST_TO_COMPARE:
            rivals = (name for names in listing.values() for name in names)
            if close := closest(missing.name, rivals, cutoff=0.8):
                return f"did you mean {close!r}?"
        return "a relative path starts from the zoo file's folder"

    def _step(self, folder: Path, part: str) -> list[Path]:
        if part == "**":
            return [root for root, _ in walk(folder)] if os.path.isdir(folder) else []
        if os.path.lexists(literal := self._child(folder, part)):
            return [literal]
        return [
            folder / name
            for folded, names in self._listing(folder).items()
            if fnmatchcase(folded, fold(part)) and (part.startswith(".") or not folded.startswith("."))
            for name in names
        ]

    def _child(self, folder: Path, name: str) -> Path:
        if os.path.lexists(folder / name):
            return folder / name
        spellings = self._listing(folder).get(fold(name), [])
        return folder / (spellings[0] if len(spellings) == 1 else name)

    def _listing(self, folder: Path) -> dict[str, list[str]]:
        if folder not in self._listings:
            listing = self._listings[folder] = defaultdict[str, list[str]](list)
            try:
                names = os.listdir(folder)  # noqa: PTH208
            except OSError:
                names = []
            for name in names:
                listing[fold(name)].append(name)
        return self._listings[folder]


def _anchored(text: str, base: Path) -> Path:
    return base / os.path.expanduser(text.strip().replace("\\", "/"))
