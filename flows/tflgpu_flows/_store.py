"""A results folder: Parquet tables that grow by one file at a time, and artifacts by content hash."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from tflgpu_core._errors import UsageError
from tflgpu_flows._job import Row
from tflgpu_flows._places import write_atomically
from tflgpu_flows._schemas import FORMAT_VERSION, SCHEMAS, VERSION_KEY

# Readers take a folder's schema from its first file by name. This one has no rows and sorts first, so an
# empty table reads, and a column that was added later reads as null in older files.
_SCHEMA_PART = "0-schema"


@dataclass(frozen=True)
class Store:
    folder: Path

    def prepare(self) -> None:
        try:
            (self.folder / "artifacts").mkdir(parents=True, exist_ok=True)
            for table, schema in SCHEMAS.items():
                (self.folder / table).mkdir(exist_ok=True)
                if set(schema.names) - self._stored_columns(table):
                    self._write(table, _SCHEMA_PART, schema.empty_table())
        except (OSError, pa.ArrowInvalid) as error:
            raise UsageError(f"cannot keep results in {self.folder}: {error}") from error

    def write(self, table: str, part: str, rows: Sequence[Row]) -> None:
        """Writing a part again replaces it, so repeated work leaves no duplicate rows."""
        if not rows:
            return
        schema = SCHEMAS[table]
        if unknown := set(rows[0]) - set(schema.names):
            raise ValueError(f"the table {table} has no column {', '.join(sorted(unknown))}")
        cleaned = [{name: _storable(value) for name, value in row.items()} for row in rows]
        self._write(table, part, pa.Table.from_pylist(cleaned, schema))

    def add_artifact(self, text: str, suffix: str) -> str:
        """The artifact's path, relative to the folder."""
        content = text.encode()
        relative = f"artifacts/{hashlib.sha256(content).hexdigest()}{suffix}"
        if not (self.folder / relative).exists():
            write_atomically(self.folder / relative, content)
        return relative

    def _stored_columns(self, table: str) -> set[str]:
        path = self.folder / table / f"{_SCHEMA_PART}.parquet"
        if not path.exists():
            return set()
        with path.open("rb") as file:
            stored = pq.read_schema(file)
        version = (stored.metadata or {}).get(VERSION_KEY, b"unknown").decode()
        if version != str(FORMAT_VERSION):
            raise UsageError(
                f"{self.folder} holds tables of format {version}, and this tflgpu writes format "
                f"{FORMAT_VERSION}: choose another folder"
            )
        return set(stored.names)

    def _write(self, table: str, part: str, content: pa.Table) -> None:
        sink = pa.BufferOutputStream()
        pq.write_table(content, sink, compression="zstd")
        write_atomically(self.folder / table / f"{part}.parquet", sink.getvalue().to_pybytes())


def _storable(value: object) -> object:
    """Arrow's strings are UTF-8, and a file's name need not be."""
    return value.encode(errors="backslashreplace").decode() if isinstance(value, str) else value
