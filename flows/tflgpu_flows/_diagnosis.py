"""Diagnoses one job in supervised children."""

from dataclasses import dataclass
from pathlib import Path

from tflgpu_flows._job import Job, JobEndedError


@dataclass(frozen=True)
class DiagnosisSummary:
    first_bad_op_index: int | None
    first_bad_op: str | None
    cause: str
    message: str
    reproducer: Path | None


def diagnose_job(job: Job, folder: Path, *, peer: bool = False) -> DiagnosisSummary:
    """Writes its files in `folder`. Raises `JobEndedError` if it cannot finish."""
    raise JobEndedError("error", "there is no diagnosis yet")
