"""A run's file in one table. It has a part for each job, and its footer says which rows are whose."""

import json
from collections.abc import Mapping

import pyarrow as pa
import pyarrow.parquet as pq

_PARTS_KEY, _INTERIM_KEY = b"tflgpu.parts", b"tflgpu.interim"
_MOST_KEPT_BYTES = 4 << 20


def join(parts: Mapping[str, pa.Table], schema: pa.Schema, earlier: bytes | None) -> bytes:
    """The file's content. With `earlier`, it is an interim version, which starts with those bytes.

    DuckDB opens a file once for its footer and again for its rows, and Arrow takes an S3 object's size from
    the listing. If the file is replaced in between, they find the earlier version where they expect it.
    Parquet allows bytes that no footer points to. The last version leaves them out, as does one that
    would be too large with them.
    """
    names, sink = sorted(parts), pa.BufferOutputStream()
    with pq.ParquetWriter(sink, schema, compression="zstd") as writer:
        if earlier is not None:
            writer.add_key_value_metadata({_INTERIM_KEY: b""})
            if len(earlier) <= _MOST_KEPT_BYTES:
                sink.write(earlier[sink.tell() :])  # The writer has begun with the same magic number.
        writer.write_table(pa.concat_tables([schema.empty_table(), *map(parts.get, names)]).combine_chunks())
        writer.add_key_value_metadata({_PARTS_KEY: json.dumps({name: len(parts[name]) for name in names})})
    return bytes(sink.getvalue())


def split(rows: pa.Table, footer: pq.FileMetaData, whole: str) -> dict[str, pa.Table]:
    """A file that was written at once is one part, named `whole`."""
    counts = json.loads((footer.metadata or {}).get(_PARTS_KEY, "null"))
    parts, start = {}, 0
    for name, count in ({whole: len(rows)} if counts is None else counts).items():
        parts[name] = rows.slice(start, count)
        start += count
    return parts


def is_interim(footer: pq.FileMetaData) -> bool:
    return _INTERIM_KEY in (footer.metadata or {})
