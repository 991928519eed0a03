"""What a run is asked to do."""

from pathlib import Path

from pydantic import BaseModel, ConfigDict, Field


class RunConfig(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)

    paths: list[Path]
    out: Path
    profiles: list[str] = Field(min_length=1)
    precisions: list[str] = Field(min_length=1)
    device: str | None
    schedule: str | None
    keep_on_cpu: tuple[str | int, ...] = ()
    max_partitions: int | None = Field(default=None, ge=1)
    quantized_ops: bool = True
    keep_fp32: tuple[str | int, ...] = ()
    reference: str = "litert"
    peer: str | None = None
    tune_seconds: float | None = Field(default=None, ge=0, le=1e6)
    seed: int = Field(ge=0, lt=2**63)
    jobs: int = Field(ge=1)
    stage_timeout_seconds: float = Field(gt=0, le=1e6)
    benchmark_seconds: float = Field(ge=0, le=1e6)
