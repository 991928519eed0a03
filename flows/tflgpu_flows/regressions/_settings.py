"""The `[gate]` table of a zoo file: how much worse a run may be before that is a regression."""

from pydantic import Field

from tflgpu_flows._settings import Table, Text


class GateSettings(Table):
    latency_ratio: float = Field(default=1.25, gt=1)
    latency_floor_ms: float = Field(default=0.01, ge=0)
    latency_history: int = Field(default=10, ge=1)
    error_ratio: float = Field(default=4.0, gt=1)
    error_floor: float = Field(default=0.05, ge=0)
    webhook: Text | None = Field(default=None, repr=False)
