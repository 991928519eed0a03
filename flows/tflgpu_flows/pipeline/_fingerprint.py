"""Hashes all that a job's rows depend on, to tell whether earlier rows can stand for it."""

import hashlib
import json
from dataclasses import asdict
from pathlib import Path
from typing import Any

from tflgpu_flows.paths import file_sha256
from tflgpu_flows.pipeline.conversion.job import ConversionJob
from tflgpu_flows.pipeline.job import Job
from tflgpu_flows.results.rows import RunRow

_OF_THE_HOST = ("code_sha256", "library_versions_json", "python_version", "cpu", "cpu_cores")
_NOT_OF_THE_JOB = ("run_id", "number", "driver_cache", "fingerprint", "advisory")
_NOT_OF_THE_ENTRY = ("tags", "expected_status", "origin", "require_gpu")


class Fingerprints:
    """Files count by their content, and each is read once."""

    def __init__(self) -> None:
        self._files: dict[Path, str | None] = {}

    def of(self, job: Job, host: RunRow) -> str:
        facts = {name: value for name, value in asdict(job).items() if name not in _NOT_OF_THE_JOB}
        facts["target"]["device"].pop("index", None)
        del facts["options"]["memory_limit_bytes"]
        return self._hash(facts, host)

    def of_conversion(self, job: ConversionJob, host: RunRow) -> str:
        facts = {name: value for name, value in asdict(job).items() if name not in _NOT_OF_THE_JOB}
        del facts["memory_limit_bytes"]
        return self._hash(facts, host)

    def _hash(self, facts: dict[str, Any], host: RunRow) -> str:
        for name in _NOT_OF_THE_ENTRY:
            del facts["entry"][name]
        if baseline := facts["entry"]["baseline"]:
            del baseline["origin"], baseline["path"]  # Its `sha256` stands for them.
        text = json.dumps([facts, list(map(host.get, _OF_THE_HOST))], sort_keys=True, default=self._file)
        return hashlib.sha256(text.encode()).hexdigest()

    def _file(self, path: Path) -> str | None:
        if path not in self._files:
            self._files[path] = file_sha256(path)
        return self._files[path]
