"""A results folder: Parquet tables that have one file for each run, and artifacts by content hash.

Other tools list a table's folder and then open its files. So no file there ever vanishes, and no row moves
from one to another: a run has only `TABLE/RUN_ID.parquet`, which it replaces atomically as it goes.

A job's rows first go to the journal, as the part `.journal/RUN_ID-NUMBER.TABLE`. A checkpoint merges the
parts into the run's file and then removes them. Until then each stands for the file's part of that name, so
our own readers miss nothing, and a checkpoint that was cut short can be done again. Only the process that
holds a run's claim may write its parts or make its checkpoints.

A run that an earlier release left unfinished has its parts in the table, as `RUN_ID-NUMBER.parquet`, or a
`.RUN_ID.merged` that stands for them all.
"""

import contextlib
import hashlib
import io
import os
import re
import threading
import time
import uuid
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from pathlib import Path, PurePosixPath
from typing import TypeVar

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from tflgpu_core.errors import UsageError
from tflgpu_core.options import OPENCL
from tflgpu_flows.addresses import public
from tflgpu_flows.paths import remove_partial_files
from tflgpu_flows.results import run_file
from tflgpu_flows.results._migration import PEER_MARK, RENAMED, peer_rows
from tflgpu_flows.results.files import SCHEMA_FILE, local_path, open_files
from tflgpu_flows.results.rows import RUN_ID, TABLES, Key, Row, RunRow
from tflgpu_flows.results.schemas import FORMAT_VERSION, SCHEMAS, VERSION_KEY

JOURNAL = ".journal"

_OF_A_RUN = re.compile(rf"\.?({RUN_ID})(?:-\d+)?\.(?:parquet|merged)")
_PART = re.compile(rf"({RUN_ID})-\d+")
_IN_JOURNAL = re.compile(rf"{re.escape(JOURNAL)}/(?P<part>(?P<run>{RUN_ID})-\d+)\.(?P<table>\w+)")
_LAST_TABLES = ("models", "conversions")  # A job writes these last, so whoever sees a row finds the others.
_OTHER_FOLDERS = (".unpublished", "artifacts", "converted", "diagnoses", "gate", "report")
# A checkpoint rewrites the run's files, so a large run skips some: together they may take this long, plus
# this share of the run's time.
_CHECKPOINT_SECONDS, _CHECKPOINT_SHARE = 3.0, 0.05
_GROUP_ROWS, _GROUP_PARTS = 50_000, 128  # Small tables take much memory until they are combined.
_READ_ATTEMPTS = 5  # Files of an earlier release may go between the listing and the reading.

_Row = TypeVar("_Row", bound=Row)


class Store:
    def __init__(self, address: str | Path) -> None:
        whole = str(address)
        self.folder = local_path(whole)  # None for a remote address.
        self.address = whole if self.folder else public(whole)  # To show, not to connect to.
        self._files = open_files(whole)
        self._journal_lock = threading.RLock()  # A checkpoint must not remove a part that it has not read.
        self._opened_at, self._checkpoint_seconds = time.monotonic(), 0.0

    def prepare(self, tables: Collection[str] = SCHEMAS.keys()) -> None:
        """Makes the folder ready for a run, or says why it cannot be."""
        try:
            stored = {table: self._stored_fields(table) for table in tables}
            for table in tables:
                if set((schema := self._schema(table)).names) - stored[table].keys():
                    self.write_table(table, SCHEMA_FILE.removesuffix(".parquet"), schema.empty_table())
                probe = f"{table}/.{uuid.uuid4().hex}.partial"
                self.write_file(probe, b"")
                self.remove_files([probe])
                for run_id, names in self._by_run(table).items():
                    if f".{run_id}.merged" in names:
                        self._finish_merge(table, run_id, names)
        except OSError as error:
            raise UsageError(f"cannot keep results in {self.address}: {error}") from error

    def check_writable(self) -> None:
        """A quick look, which creates nothing."""
        if self.folder:
            nearest = next(
                path for path in (self.folder, *self.folder.absolute().parents) if os.path.lexists(path)
            )
            if not os.path.isdir(nearest) or not os.access(nearest, os.W_OK | os.X_OK):  # noqa: PTH112
                raise UsageError(f"cannot keep results in {self.address}: {nearest} is not a writable folder")
        else:
            self.prepare()

    def check(self) -> None:
        """For readers: fails unless there is a folder whose tables, if it has any, are of our format."""
        try:
            if not self._stored_fields("runs") and not self._files.exists(""):
                raise UsageError(f"there is no results folder at {self.address}")
        except OSError as error:
            raise UsageError(f"cannot read the results in {self.address}: {error}") from error

    def read(
        self, table: str, *, runs: Collection[str] | None = None, columns: Sequence[str] | None = None
    ) -> pa.Table:
        """The rows of those runs, by default in today's columns. Only their files are opened."""
        names = list(columns or SCHEMAS[table].names)
        for _ in range(_READ_ATTEMPTS - 1):
            with contextlib.suppress(FileNotFoundError):
                return self._read(table, runs, names)
        return self._read(table, runs, names)

    def rows(
        self, kind: type[_Row], *, runs: Collection[str] | None = None, columns: Sequence[str] | None = None
    ) -> list[_Row]:
        return list(self.read(TABLES[kind], runs=runs, columns=columns).to_pylist())

    def by_key(self, kind: type[_Row], run_id: str) -> dict[Key, _Row]:
        """For a table that has one row per key."""
        return {Key.of(row): row for row in self.rows(kind, runs=[run_id])}

    def read_parts(self, kind: type[_Row], run_id: str) -> dict[str, list[_Row]]:
        """A run's rows by the name that they were written under."""
        table = TABLES[kind]
        parts = self._load_journal(table, self._journal()[table][run_id], SCHEMAS[table])
        parts = self._load_parts(table, run_id, self._by_run(table)[run_id], SCHEMAS[table]) | parts
        return {name: rows.to_pylist() for name, rows in parts.items()}

    def remove_parts(self, table: str, run_id: str, *, but: Collection[str]) -> None:
        self._adopt_old_parts(table, run_id)
        self._merge(table, run_id, only=but)

    def write(self, table: str, part: str, rows: Sequence[Mapping[str, object]]) -> None:
        """Writing a part again replaces it, so repeated work leaves no duplicate rows."""
        if not rows:
            return
        schema = SCHEMAS[table]
        if unknown := set(rows[0]) - set(schema.names):
            raise ValueError(f"the table {table} has no column {', '.join(sorted(unknown))}")
        cleaned = [{name: storable(value) for name, value in row.items()} for row in rows]
        self.write_table(table, part, pa.Table.from_pylist(cleaned, schema))

    def write_table(self, table: str, part: str, content: pa.Table) -> None:
        sink = io.BytesIO()
        pq.write_table(content, sink, compression="zstd")
        place = _in_journal(table, part) if _PART.fullmatch(part) else f"{table}/{part}.parquet"
        self.write_file(place, sink.getvalue())

    def add_artifact(self, text: str, suffix: str) -> str:
        """The artifact's path, relative to the folder."""
        content = text.encode()
        relative = f"artifacts/{hashlib.sha256(content).hexdigest()}{suffix}"
        if not self.has_file(relative):
            self.write_file(relative, content)
        return relative

    def compact(self, run_id: str) -> None:
        """The last checkpoint of a run that has finished or stopped. It can still be resumed afterwards."""
        for table in _in_writing_order():
            self._adopt_old_parts(table, run_id)
            self._merge(table, run_id, is_last=True)

    def remove_partial_files(self) -> None:
        """Those of writers that were killed. An object store has none."""
        if self.folder:
            for name in (*SCHEMAS, JOURNAL, *_OTHER_FOLDERS):
                for folder, _, _ in os.walk(self.folder / name):
                    remove_partial_files(Path(folder))

    def locate(self, relative: str) -> str:
        return f"{self.folder.absolute() if self.folder else self.address.rstrip('/')}/{relative}"

    def has_file(self, relative: str) -> bool:
        return self._files.exists(_inside(relative))

    def read_file(self, relative: str) -> bytes | None:
        try:
            return self._files.read(_inside(relative))
        except FileNotFoundError:
            return None

    def write_file(self, relative: str, content: bytes) -> None:
        """A job's last part brings a checkpoint, also if it comes as a file from a Dask worker."""
        part = _IN_JOURNAL.fullmatch(relative)
        with self._journal_lock if part else contextlib.nullcontext():
            self._files.write(_inside(relative), io.BytesIO(content))
            if part and part["table"] in _LAST_TABLES:
                self._checkpoint(part["run"])

    def list_files(self, folder: str) -> list[str]:
        """The names directly in a folder, which need not exist."""
        return sorted(self._files.names(_inside(folder)))

    def remove_files(self, relatives: Iterable[str]) -> None:
        self._files.remove(map(_inside, relatives))

    def _by_run(self, table: str) -> dict[str, list[str]]:
        """Files whose names tell no run, such as those that a user merged, come under the empty id."""
        found = defaultdict(list)
        for name in self.list_files(table):
            if match := _OF_A_RUN.fullmatch(name):
                found[match[1]].append(name)
            elif name.endswith(".parquet") and name != SCHEMA_FILE and name[0] not in "._":
                found[""].append(name)
        return found

    def _journal(self) -> dict[str, dict[str, list[str]]]:
        """The names of the parts, by table and run."""
        found: dict[str, dict[str, list[str]]] = defaultdict(lambda: defaultdict(list))
        for name in self.list_files(JOURNAL):
            if match := _IN_JOURNAL.fullmatch(f"{JOURNAL}/{name}"):
                found[match["table"]][match["run"]].append(match["part"])
        return found

    def _checkpoint(self, run_id: str) -> None:
        started = time.monotonic()
        if self._checkpoint_seconds < _CHECKPOINT_SECONDS + _CHECKPOINT_SHARE * (started - self._opened_at):
            journal = self._journal()
            for table in _in_writing_order():
                if run_id in journal[table]:
                    self._merge(table, run_id)
            self._checkpoint_seconds += time.monotonic() - started

    def _merge(
        self, table: str, run_id: str, *, only: Collection[str] | None = None, is_last: bool = False
    ) -> None:
        """Moves the run's parts from the journal into its file, which keeps all parts or `only` some."""
        with self._journal_lock:
            waiting, relative = self._journal()[table][run_id], f"{table}/{run_id}.parquet"
            if (earlier := self.read_file(relative)) is None and not waiting:
                return
            schema = self._schema(table)
            parts, is_interim = {}, False
            if earlier is not None:
                with self._parsing(relative, earlier) as file:
                    parts = run_file.split(_conform(file, schema), file.metadata, run_id)
                    is_interim = run_file.is_interim(file.metadata)
            parts |= self._load_journal(table, waiting, schema)
            kept = {name: rows for name, rows in parts.items() if only is None or name in only}
            if waiting or len(kept) < len(parts) or (is_last and is_interim):
                self.write_file(relative, run_file.join(kept, schema, None if is_last else earlier or b""))
                self.remove_files(_in_journal(table, name) for name in waiting)

    def _adopt_old_parts(self, table: str, run_id: str) -> None:
        names = self._by_run(table)[run_id]
        if f".{run_id}.merged" in names:
            self._finish_merge(table, run_id, names)
            return
        for name in names:
            if _PART.fullmatch(part := name.removesuffix(".parquet")):
                self._files.rename(f"{table}/{name}", _in_journal(table, part))

    def _read(self, table: str, runs: Collection[str] | None, columns: list[str]) -> pa.Table:
        needed = columns if "run_id" in columns else [*columns, "run_id"]
        known = SCHEMAS[table] if set(needed) <= set(SCHEMAS[table].names) else self._schema(table)
        schema = pa.schema(map(known.field, needed), known.metadata)
        rows = self._read_files(table, runs, schema)
        if table in ("models", "latency") and PEER_MARK in self._stored_fields("models"):
            every = self.rows(RunRow, runs=runs, columns=["run_id", "adapter", "targets"])
            adapters = {
                run["run_id"]: run["adapter"] for run in every if run["adapter"] and not run["targets"]
            }
            old = self._read_files("models", adapters, self._schema("models")).to_pylist()
            rows = pa.concat_tables(
                [rows, pa.Table.from_pylist(list(peer_rows(table, old, adapters)), schema)]
            )
        return rows.select(columns)

    def _read_files(self, table: str, runs: Collection[str] | None, schema: pa.Schema) -> pa.Table:
        wanted = None if runs is None else set(runs)
        parts = self._load_runs(table, wanted, schema)
        rows = pa.concat_tables([schema.empty_table(), *_grouped(parts)])
        return (
            rows if wanted is None else rows.filter(pc.is_in(rows["run_id"], pa.array(wanted, pa.string())))
        )

    def _load_runs(self, table: str, wanted: set[str] | None, schema: pa.Schema) -> Iterator[pa.Table]:
        """The journal comes first: a part that has left it by then is in its run's file."""
        waiting = {
            run_id: self._load_journal(table, names, schema)
            for run_id, names in self._journal()[table].items()
            if wanted is None or run_id in wanted
        }
        files = self._by_run(table)
        for run_id in sorted(files.keys() | waiting.keys()):
            if run_id in waiting:
                parts = self._load_parts(table, run_id, files[run_id], schema) | waiting[run_id]
                yield from (parts[name] for name in sorted(parts))
            elif wanted is None or not run_id or run_id in wanted:
                yield from (self._load(f"{table}/{name}", schema) for name in _current(run_id, files[run_id]))

    def _load_journal(self, table: str, names: Iterable[str], schema: pa.Schema) -> dict[str, pa.Table]:
        parts = {}
        for name in names:
            with contextlib.suppress(FileNotFoundError):  # A checkpoint has taken it.
                parts[name] = self._load(_in_journal(table, name), schema)
        return parts

    def _load_parts(
        self, table: str, run_id: str, names: list[str], schema: pa.Schema
    ) -> dict[str, pa.Table]:
        parts: dict[str, pa.Table] = {}
        for name in _current(run_id, names):
            with self._parsing(f"{table}/{name}") as file:
                parts |= run_file.split(_conform(file, schema), file.metadata, name.removesuffix(".parquet"))
        return parts

    def _load(self, relative: str, schema: pa.Schema) -> pa.Table:
        with self._parsing(relative) as file:
            return _conform(file, schema)

    def _schema(self, table: str) -> pa.Schema:
        """Today's, with the columns that only this folder's older files have."""
        schema = SCHEMAS[table]
        retired = (field for name, field in self._stored_fields(table).items() if name not in schema.names)
        return pa.schema([*schema, *retired], schema.metadata)

    @contextlib.contextmanager
    def _parsing(self, relative: str, content: bytes | None = None) -> Iterator[pq.ParquetFile]:
        content = self._files.read(relative) if content is None else content
        try:
            file = pq.ParquetFile(pa.BufferReader(content))
            version = (file.metadata.metadata or {}).get(VERSION_KEY, b"%d" % FORMAT_VERSION).decode()
            if version != str(FORMAT_VERSION):
                raise UsageError(
                    f"{self.address} holds tables of format {version}, and this tflgpu knows format "
                    f"{FORMAT_VERSION}: upgrade tflgpu, or choose another folder"
                )
            yield file
        except (pa.ArrowException, OSError) as error:
            raise UsageError(f"{self.address}/{relative} is damaged; move it away ({error})") from error

    def _finish_merge(self, table: str, run_id: str, names: Sequence[str]) -> None:
        hidden, whole = f".{run_id}.merged", f"{run_id}.parquet"
        self.remove_files(f"{table}/{name}" for name in names if name not in (hidden, whole))
        with contextlib.suppress(FileNotFoundError):  # Another run has finished it.
            self._files.rename(f"{table}/{hidden}", f"{table}/{whole}")

    def _stored_fields(self, table: str) -> dict[str, pa.Field]:
        try:
            with self._parsing(f"{table}/{SCHEMA_FILE}") as file:
                return {field.name: field for field in file.schema_arrow}
        except FileNotFoundError:
            return {}


def storable(value: object) -> object:
    """Arrow's strings are UTF-8, and a file's name need not be."""
    if isinstance(value, list):
        return list(map(storable, value))
    return value.encode(errors="backslashreplace").decode() if isinstance(value, str) else value


def _conform(file: pq.ParquetFile, schema: pa.Schema) -> pa.Table:
    """The file's rows in those columns, of which it may lack some."""
    stored = set(file.schema_arrow.names)
    sources = [name if name in stored else RENAMED.get(name) for name in schema.names]
    rows = file.read([name for name in dict.fromkeys(sources) if name in stored], use_threads=False)
    arrays = {
        field.name: rows[source] if source in stored else pa.nulls(len(rows), field.type)
        for field, source in zip(schema, sources, strict=True)
    }
    if "target" in arrays:
        arrays["target"] = arrays["target"].fill_null(OPENCL)
    return pa.table(arrays, schema=schema)


def _in_journal(table: str, part: str) -> str:
    return f"{JOURNAL}/{part}.{table}"


def _in_writing_order() -> list[str]:
    return sorted(SCHEMAS.keys() - {"runs"}, key=lambda table: (table in _LAST_TABLES, table))


def _current(run_id: str, names: list[str]) -> list[str]:
    """A merged file stands for all of its run's parts."""
    return [name for name in (f".{run_id}.merged", f"{run_id}.parquet") if name in names][:1] or names


def _grouped(parts: Iterable[pa.Table]) -> Iterator[pa.Table]:
    group: list[pa.Table] = []
    for part in parts:
        group.append(part)
        if len(group) == _GROUP_PARTS or sum(map(len, group)) >= _GROUP_ROWS:
            yield pa.concat_tables(group).combine_chunks()
            group = []
    if group:
        yield pa.concat_tables(group).combine_chunks()


def _inside(relative: str) -> str:
    path = PurePosixPath(relative)
    if path.is_absolute() or ".." in path.parts or "\0" in relative:
        raise UsageError(f"{relative!r} is not inside the results folder")
    return relative
