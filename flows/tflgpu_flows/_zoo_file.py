"""The format of a zoo file."""

import tomllib
from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import (
    BaseModel,
    ConfigDict,
    Field,
    StringConstraints,
    ValidationError,
    field_validator,
    model_validator,
)

from tflgpu_core._errors import UsageError
from tflgpu_core.runtime._options import PRECISIONS
from tflgpu_flows._faults import list_faults
from tflgpu_flows._settings import Matrix, RunDefaults, Timetable
from tflgpu_flows.regressions._settings import GateSettings

_Text = Annotated[str, StringConstraints(min_length=1, pattern=r"^[^\x00]*$")]
_Shape = list[Annotated[int, Field(ge=1)]]
_NameOrIndex = _Text | Annotated[int, Field(ge=0)]


class _Table(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, strict=True, allow_inf_nan=False)


class Wheel(_Table):
    """A wheel that holds models. The tags pick one file, whichever Python does the downloading."""

    requirement: str = Field(pattern=r"^[A-Za-z0-9][\w.-]*==[\w.!+]+$")
    platform: str = Field(pattern=r"^[\w.]+$")
    python_version: str = Field(pattern=r"^\d+\.\d+$")


class Synthetic(_Table):
    """The arguments of `recurrent_model`."""

    cell: str
    steps: int = 32
    batch: int = 1
    inputs: int = 16
    cells: int = 64


class ZooInput(_Table):
    """An `InputSpec`, which checks that the keys go together. A bare text stands for `file`."""

    file: list[_Text] = Field(default_factory=list, min_length=1)
    range: list[float] | None = Field(default=None, min_length=2, max_length=2)
    mean: list[float] = Field(default_factory=list)
    std: list[float] = Field(default_factory=list)
    resize: str | None = None
    bgr: bool = False

    @model_validator(mode="before")
    @classmethod
    def _expand_a_bare_file(cls, value: Any) -> Any:
        return {"file": value} if isinstance(value, str) else value

    @field_validator("file", "mean", "std", mode="before")
    @classmethod
    def _expand_one_value(cls, value: Any) -> Any:
        return value if isinstance(value, list) else [value]


class ZooTolerance(_Table):
    """A `ToleranceOverride`."""

    relative: float | None = Field(default=None, ge=0)
    absolute: float | None = Field(default=None, ge=0)
    output: _NameOrIndex | None = None
    precision: str | None = None

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.relative is None and self.absolute is None:
            raise ValueError("a tolerance needs relative or absolute")
        if self.precision not in (None, *PRECISIONS):
            raise ValueError(f"there is no precision {self.precision!r}; choose from {', '.join(PRECISIONS)}")
        return self


class ZooModel(_Table):
    path: _Text = ""
    synthetic: Synthetic | None = None
    name: _Text | None = None
    wheel: str | None = None
    sha256: Annotated[str, StringConstraints(pattern=r"^[0-9a-fA-F]{64}$", to_lower=True)] | None = None
    signature: _Text | None = None
    input_shapes: dict[str, _Shape] | None = None
    keep_on_cpu: list[_NameOrIndex] = Field(default_factory=list)
    keep_fp32: list[_NameOrIndex] = Field(default_factory=list)
    max_partitions: int | None = Field(default=None, ge=1)
    quantized_ops: bool = True
    input: ZooInput | None = None
    inputs: dict[str, ZooInput] = Field(default_factory=dict)
    tolerances: list[ZooTolerance] = Field(default_factory=list)

    @model_validator(mode="after")
    def _check_source(self) -> Self:
        if bool(self.path) == bool(self.synthetic):
            raise ValueError("a model needs either path or synthetic")
        if self.synthetic and self.wheel:
            raise ValueError("a synthetic model comes from no wheel")
        return self


class ZooFile(_Table):
    name: _Text | None = None
    matrix: Matrix = Matrix()
    run: RunDefaults = RunDefaults()
    schedule: Timetable | None = None
    gate: GateSettings = GateSettings()
    wheels: dict[str, Wheel] = {}
    models: list[ZooModel] = Field(min_length=1)

    @model_validator(mode="after")
    def _check_models(self) -> Self:
        named = set()
        for model in self.models:
            if model.wheel is not None and model.wheel not in self.wheels:
                raise ValueError(f"{model.path} is in the wheel {model.wheel!r}, which [wheels] lacks")
            if model.wheel is not None and model.sha256 is None:
                raise ValueError(f"{model.path} is downloaded, so it needs a sha256")
            if model.name and (model.name, model.signature) in named:
                raise ValueError(f"two models are named {model.name!r}")
            named.add((model.name, model.signature))
        return self


def read_zoo_file(path: Path) -> ZooFile:
    try:
        return ZooFile.model_validate(tomllib.loads(path.read_text(encoding="utf-8-sig")))
    except OSError as error:
        raise UsageError(f"cannot read the zoo file {path}: {error.strerror}") from error
    except UnicodeDecodeError as error:
        raise UsageError(f"{path} is not UTF-8, which TOML requires: save it as UTF-8") from error
    except tomllib.TOMLDecodeError as error:
        raise UsageError(f"{path} is not valid TOML: {error}") from error
    except ValidationError as error:
        raise UsageError(f"{path}: {list_faults(error, ZooFile)}") from error
