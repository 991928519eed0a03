"""The tables of a zoo file that say how it is run: `[matrix]`, `[run]` and `[schedule]`."""

import zoneinfo
from contextlib import suppress
from datetime import UTC, datetime
from typing import Annotated

from cronsim import CronSim, CronSimError
from pydantic import (
    BaseModel,
    BeforeValidator,
    ByteSize,
    ConfigDict,
    Field,
    StringConstraints,
    TypeAdapter,
    ValidationError,
    field_validator,
)

InputShapes = dict[str, list[int]]
Text = Annotated[str, StringConstraints(min_length=1, pattern=r"^[^\x00]*$")]
Choice = Annotated[Text, StringConstraints(to_lower=True, strip_whitespace=True)]


def _check_size(value: object) -> int:
    """A bare small number was surely meant in another unit than bytes."""
    with suppress(ValidationError):
        if (size := int(TypeAdapter(ByteSize).validate_python(value))) >= 1_000_000:
            return size
    raise ValueError('expected a size with its unit, such as "8GB" or "512MiB"')


Size = Annotated[int, BeforeValidator(_check_size)]


class Table(BaseModel):
    """A table of a TOML file."""

    model_config = ConfigDict(
        extra="forbid", frozen=True, strict=True, allow_inf_nan=False, hide_input_in_errors=True
    )


class Matrix(Table):
    targets: list[Choice] | None = Field(default=None, min_length=1)
    profiles: list[Choice] | None = Field(default=None, min_length=1)
    precisions: list[Choice] | None = Field(default=None, min_length=1)
    devices: list[Text | Annotated[int, Field(ge=0)]] | None = Field(default=None, min_length=1)


class RunDefaults(Table):
    """Each key is an option of `tflgpu run`, which overrides it."""

    out: Text | None = None
    schedule: Choice | None = None
    reference: Choice | None = None
    peer: Choice | None = None
    require_gpu: bool | None = None
    convert: bool | None = None
    tune_seconds: float | None = Field(default=None, ge=0)
    seed: int | None = Field(default=None, ge=0)
    jobs: int | None = Field(default=None, ge=1)
    timeout: float | None = Field(default=None, gt=0)
    memory_limit: Size | None = None
    benchmark_seconds: float | None = Field(default=None, ge=0)
    changed_only: bool | None = None
    dask: Text | None = None
    model_folder: Text | None = None


class Timetable(Table):
    cron: Text
    timezone: Text = "UTC"
    port: int = Field(default=4200, ge=0, le=65535)

    @field_validator("timezone")
    @classmethod
    def _spell_timezone(cls, value: str) -> str:
        known = {name.lower(): name for name in zoneinfo.available_timezones()}
        if value.lower() not in known:
            raise ValueError(f"there is no time zone {value!r}; write one like Europe/Berlin or UTC")
        return known[value.lower()]

    def next_after(self, moment: datetime) -> datetime | None:
        """None unless `cron` has the usual five fields, and ever fires."""
        with suppress(CronSimError, StopIteration):
            if len(self.cron.split()) == 5:  # Libraries disagree on the meaning of a sixth.
                local = moment.astimezone(zoneinfo.ZoneInfo(self.timezone))
                return next(CronSim(self.cron, local)).astimezone(UTC)
        return None


class GateSettings(Table):
    latency_ratio: float = Field(default=1.25, gt=1)
    latency_floor_ms: float = Field(default=0.01, ge=0)
    latency_history: int = Field(default=10, ge=1)
    error_ratio: float = Field(default=4.0, gt=1)
    error_floor: float = Field(default=0.05, ge=0)
    webhook: Text | None = Field(default=None, repr=False)
