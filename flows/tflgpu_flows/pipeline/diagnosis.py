"""Diagnoses one job in supervised children, and writes what it finds to a folder."""

import json
from pathlib import Path
from typing import Any

from tflgpu_core.diagnosis.diagnose import diagnose
from tflgpu_core.diagnosis.files import FILE_NAMES, files_of, toml_lines
from tflgpu_core.diagnosis.finding import Diagnosis
from tflgpu_core.errors import UsageError
from tflgpu_core.targets.opencl.target import OpenCl
from tflgpu_core.validation.reference import Reference
from tflgpu_core.workers.resources import MemoryCap
from tflgpu_flows.paths import remove_partial_files, write_atomically
from tflgpu_flows.pipeline._reference_cache import references_of
from tflgpu_flows.pipeline._stages import Stages, start_worker
from tflgpu_flows.pipeline.binding import bind_job
from tflgpu_flows.pipeline.job import Job

Report = dict[str, Any]  # What `tflgpu diagnose --json` prints; see docs/reference/commands.md.

_REPORT = "diagnosis.json"
_SEARCH_SHARE = 1 / 3  # Of a stage's deadline, which leaves time to check what the search found.


def diagnose_job(job: Job, folder: Path) -> Report:
    """Replaces any earlier diagnosis in `folder`."""
    paths = {key: folder / name for key, name in FILE_NAMES.items()}
    read = {job.entry.path.resolve(), *(path.resolve() for spec in job.entry.inputs for path in spec.files)}
    if taken := [path for path in paths.values() if path.resolve() in read]:
        raise UsageError(f"the diagnosis would replace {taken[0]}, which it reads; choose another folder")
    folder.mkdir(parents=True, exist_ok=True)
    remove_partial_files(folder)
    with MemoryCap(job.options.memory_limit_bytes):
        job = bind_job(job)
        with start_worker(_Examiner(job, job.pinned_target), job.driver_cache) as worker:
            references, _ = references_of(job, worker, worker.call(Stages.parse).ops)
            report, files = worker.call(_Examiner.examine, references)
    for key, path in paths.items():
        if key in files:
            write_atomically(path, files[key])
        else:
            path.unlink(missing_ok=True)
    report |= {key: str(path.absolute()) if key in files else None for key, path in paths.items()}
    write_atomically(folder / _REPORT, json.dumps(report, indent=1).encode())
    return report


class _Examiner(Stages):
    def examine(self, references: list[Reference]) -> tuple[Report, dict[str, bytes]]:
        with self._for_parts(seconds := self.job.options.timeout_seconds * _SEARCH_SHARE) as target:
            found = diagnose(self._case(references), target, seconds)
        return self._report(found), files_of(found, self._plan)

    def _report(self, found: Diagnosis) -> Report:
        job, target, site = self.job, self.target, found.culprit
        runtime = "tflgpu" if isinstance(target, OpenCl) else target.name
        caller = site.frame.caller if site else None
        cures = {"keep_on_cpu": found.keep_on_cpu, "keep_fp32": found.keep_fp32}
        lines = {key: [*getattr(job.entry.options, key), *ops] for key, ops in cures.items() if ops}
        return {
            "model": job.entry.name,
            "target": target.name,
            "precision": target.precision,
            "device": job.target.device.name,
            "runtime": f"{runtime} on {job.target.device.name}",
            "bound_dimensions": job.binding and job.binding.description,
            "status": found.status,
            "cause": found.cause,
            "message": found.message,
            "first_bad_op": {"index": site.operator.index, "op": site.operator.name} if site else None,
            "subgraph": site.frame.subgraph.index if site else None,
            "caller": {"index": caller.index, "op": caller.name} if caller else None,
            "pass": found.bad_pass,
            "confirmed": found.confirmed,
            **{key: list(ops) for key, ops in cures.items()},
            "zoo_lines": toml_lines(lines) or None,
        }
