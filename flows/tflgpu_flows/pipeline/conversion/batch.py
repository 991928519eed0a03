"""Converts many files into a folder, as a Prefect flow."""

from collections import defaultdict
from contextlib import closing, suppress
from dataclasses import replace
from datetime import UTC, datetime
from functools import cached_property
from pathlib import Path

from tflgpu_flows.addresses import explain
from tflgpu_flows.paths import file_sha256
from tflgpu_flows.pipeline.conversion.destination import FileNames, check_destinations, write_files
from tflgpu_flows.pipeline.conversion.job import ConversionJob
from tflgpu_flows.pipeline.conversion.product import convert_file
from tflgpu_flows.pipeline.conversion.request import ConversionRequest, on_adapter, originals_of
from tflgpu_flows.pipeline.conversion.rows import rows_of
from tflgpu_flows.pipeline.conversion.summary import count_conversions
from tflgpu_flows.pipeline.ownership import owning
from tflgpu_flows.pipeline.threads import in_threads
from tflgpu_flows.progress import announce, relaying, show_count
from tflgpu_flows.results.rows import ConversionRow, Key, new_run_id
from tflgpu_flows.results.statuses import WHOLE_STATUSES
from tflgpu_flows.results.store import Store
from tflgpu_flows.zoo.bundles import is_bundle

CONVERT_FLOW = "tflgpu-convert"


class Batch:
    """A mistake in the call fails here, before Prefect starts, unless it takes a download to tell."""

    def __init__(self, request: ConversionRequest, folder: Path) -> None:
        self.id, self.store = new_run_id(datetime.now(UTC)), Store(folder)
        self._request, self._folder = request, folder
        self.store.check_writable()
        self._zoo = request.open_zoo(without=self._written_earlier())
        if self._zoo.is_local:
            _ = self._planned

    def run(self) -> dict[Key, ConversionRow]:
        """The flow run fails unless every model is whole."""
        from prefect import State, flow, get_run_logger
        from prefect.exceptions import FailedRun
        from prefect.states import Completed, Failed

        rows: dict[Key, ConversionRow] = {}
        faults: list[Exception] = []

        @flow(name=CONVERT_FLOW, flow_run_name=self.id, persist_result=False)
        def convert_all() -> State[None]:
            try:
                with relaying(get_run_logger().info):
                    rows.update(self._convert_all())
            except Exception as error:  # Prefect would store its words as they are.
                faults.append(error)
                return Failed(message=explain(error))
            is_whole = all(row["status"] in WHOLE_STATUSES for row in rows.values())
            return (Completed if is_whole else Failed)(message=count_conversions(rows))

        with suppress(FailedRun):
            convert_all()
        if faults:
            raise faults[0]
        return rows

    def _written_earlier(self) -> list[Path]:
        """The folder may lie inside one that is converted, and these files are no new originals."""
        hashes = defaultdict(set)
        for row in self.store.rows(ConversionRow, columns=["converted_path", "converted_sha256"]):
            if row["converted_path"]:
                hashes[self._folder / row["converted_path"]].add(row["converted_sha256"])
        return [path for path, known in hashes.items() if file_sha256(path) in known]

    @cached_property
    def _planned(self) -> list[tuple[ConversionJob, str]]:
        """Each job with its file, relative to the folder."""
        names, planned = FileNames(), []
        for job in self._request.jobs(self._zoo):
            stem = names.claim(f"{job.entry.name}-{job.signature}" if job.signature else job.entry.name)
            suffix = ".task" if is_bundle(job.entry) else ".tflite"
            planned.append((replace(job, run_id=self.id), stem + suffix))
        check_destinations([self._folder / relative for _, relative in planned], originals_of(self._zoo))
        return planned

    def _convert_all(self) -> dict[Key, ConversionRow]:
        planned, adapter = self._planned, self._request.find_adapter()
        self.store.prepare(["conversions"])

        def convert(plan: tuple[ConversionJob, str]) -> None:
            job, relative = plan
            product = convert_file(on_adapter(job, adapter))
            if product.content is not None:
                write_files(self._folder / relative, product.content, product.state)
            self.store.write("conversions", job.stem, rows_of(product, relative))
            announce(f"{job.label}: {product.status}")

        show_count(0, len(planned))
        with owning(self.store, self.id):
            with closing(in_threads(convert, planned, self._request.config.jobs)) as ends:
                for done, _ in enumerate(ends, 1):
                    show_count(done, len(planned))
            self.store.compact(self.id)
        return dict(sorted(self.store.by_key(ConversionRow, self.id).items()))
