"""Conversion as a stage of a run, which keeps its files under `converted/` in the store."""

import hashlib
import re
from collections.abc import Sequence

from tflgpu_flows.pipeline.conversion.destination import state_name
from tflgpu_flows.pipeline.conversion.job import ConversionJob
from tflgpu_flows.pipeline.conversion.product import convert_file
from tflgpu_flows.pipeline.conversion.rows import rows_of
from tflgpu_flows.results.rows import ConversionRow, Key
from tflgpu_flows.results.store import Store, storable

_NAME_LENGTH, _HASH_DIGITS = 80, 16


def convert_and_store(job: ConversionJob, store: Store) -> ConversionRow:
    """The row goes last, so that whoever sees it finds the files. Runs with equal files share them."""
    product = convert_file(job)
    digest = hashlib.sha256((product.content or b"") + (product.state or b"")).hexdigest()
    name = re.sub(r"[^A-Za-z0-9_-]", "_", job.entry.name)[:_NAME_LENGTH]
    relative = f"converted/{name}-{job.options.precision}-{digest[:_HASH_DIGITS]}.tflite"
    for path, content in ((state_name(relative), product.state), (relative, product.content)):
        if content is not None and not store.has_file(path):
            store.write_file(path, content)
    (row,) = rows_of(product, relative)
    store.write("conversions", job.stem, [row])
    return row


def remaining_conversions(store: Store, run_id: str, jobs: Sequence[ConversionJob]) -> list[ConversionJob]:
    """What a stopped run has left to convert. Drops every other part of the table."""
    parts = store.read_parts(ConversionRow, run_id)
    done = {
        job.stem
        for job in jobs
        if [row["fingerprint"] for row in parts.get(job.stem, [])] == [job.fingerprint]
    }
    store.remove_parts("conversions", run_id, but=done)
    return [job for job in jobs if job.stem not in done]


def carry_conversions(store: Store, source: str, jobs: Sequence[ConversionJob]) -> list[ConversionJob]:
    """Repeats the rows of the run `source` for unchanged jobs whose files remain, and gives the others."""
    earlier, left = store.by_key(ConversionRow, source), []
    for job in jobs:
        row = earlier.get(Key(*(str(storable(part)) for part in job.key)))
        if row and row["fingerprint"] == job.fingerprint and _has_its_files(store, row):
            carried = row | {"run_id": job.run_id, "carried_from": row["carried_from"] or source}
            store.write("conversions", job.stem, [carried])
        else:
            left.append(job)
    return left


def _has_its_files(store: Store, row: ConversionRow) -> bool:
    """A failure has none, so it is always tried again."""
    paths = filter(None, (row["converted_path"], row["state_path"]))
    return bool(row["converted_path"]) and all(map(store.has_file, paths))
