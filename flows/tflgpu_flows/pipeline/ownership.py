"""Says who writes a run's rows, so that the next run can clear up after one that was killed.

`.journal/RUN_ID` holds the `claims_id` of the run's process. Only a process with the same id can tell that
the run is dead, so the files of a run from another machine or user are left to that one, or to `--resume`.
"""

import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from tflgpu_core.errors import UsageError
from tflgpu_flows.pipeline import unpublished
from tflgpu_flows.pipeline.locks import claim, claims_id
from tflgpu_flows.results.rows import RUN_ID, RunRow
from tflgpu_flows.results.store import JOURNAL, Store


@contextmanager
def owning(store: Store, run_id: str) -> Iterator[None]:
    """Claims the run. However the block ends, the run's rows are in the tables afterwards."""
    with claim(run_id):
        _clear_up_after_others(store)
        store.write_file(f"{JOURNAL}/{run_id}", claims_id())
        try:
            yield
        except BaseException:
            with suppress(OSError, UsageError):  # As on a full disk. The next run then does it.
                _close(store, run_id)
            raise
        store.remove_files([f"{JOURNAL}/{run_id}"])


def _clear_up_after_others(store: Store) -> None:
    store.remove_partial_files()
    for run_id in store.list_files(JOURNAL):
        # It is still going, or its files are damaged or not ours to change. None of that stops this run.
        with suppress(OSError, UsageError):
            if re.fullmatch(RUN_ID, run_id) and store.read_file(f"{JOURNAL}/{run_id}") == claims_id():
                with claim(run_id):
                    _close(store, run_id)


def _close(store: Store, run_id: str) -> None:
    store.compact(run_id)
    if not store.rows(RunRow, runs=[run_id], columns=["run_id"]):  # So there is nothing to resume or post.
        unpublished.unmark(store, run_id)
    store.remove_files([f"{JOURNAL}/{run_id}"])
