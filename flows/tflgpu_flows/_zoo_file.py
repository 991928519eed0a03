"""The format of a zoo file."""

import tomllib
from pathlib import Path
from typing import Annotated, Self

from pydantic import BaseModel, ConfigDict, Field, StringConstraints, ValidationError, model_validator

from tflgpu_core._errors import UsageError
from tflgpu_flows._config import list_faults

_Text = Annotated[str, StringConstraints(min_length=1, pattern=r"^[^\x00]*$")]
_Shape = list[Annotated[int, Field(ge=1)]]


class _Table(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, strict=True)


class Wheel(_Table):
    """A wheel that holds models. The tags pick one file, whichever Python does the downloading."""

    requirement: str = Field(pattern=r"^[A-Za-z0-9][\w.-]*==[\w.!+]+$")
    platform: str = Field(pattern=r"^[\w.]+$")
    python_version: str = Field(pattern=r"^\d+\.\d+$")


class ZooModel(_Table):
    path: _Text
    name: _Text | None = None
    wheel: str | None = None
    sha256: Annotated[str, StringConstraints(pattern=r"^[0-9a-fA-F]{64}$", to_lower=True)] | None = None
    signature: _Text | None = None
    input_shapes: dict[str, _Shape] | None = None
    keep_on_cpu: list[_Text | Annotated[int, Field(ge=0)]] = Field(default_factory=list)
    keep_fp32: list[_Text | Annotated[int, Field(ge=0)]] = Field(default_factory=list)
    max_partitions: int | None = Field(default=None, ge=1)
    quantized_ops: bool = True


class ZooFile(_Table):
    name: _Text | None = None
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
        raise UsageError(f"{path}: {list_faults(error)}") from error
