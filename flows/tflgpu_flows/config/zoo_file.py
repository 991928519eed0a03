"""The format of a zoo file."""

import os
import re
import tomllib
from collections.abc import Collection
from contextlib import suppress
from dataclasses import fields
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Self

from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
    ValidationError,
    create_model,
    field_validator,
    model_validator,
)

from tflgpu_core.errors import UsageError
from tflgpu_core.limits import Limits
from tflgpu_core.options import LITERT_PROFILE, OPENCL, PRECISIONS, SCHEDULES, TARGETS
from tflgpu_core.planning.profiles import PROFILES
from tflgpu_core.tflite.reader import OP_NAMES
from tflgpu_flows.addresses import is_address
from tflgpu_flows.config.arguments import check_url
from tflgpu_flows.config.faults import list_faults, suggest
from tflgpu_flows.config.settings import Choice, GateSettings, Matrix, RunDefaults, Table, Text, Timetable
from tflgpu_flows.config.spelling import is_pattern
from tflgpu_flows.results.statuses import STATUSES

_BACKSLASH_ADVICE = "a backslash in double quotes starts an escape, so write / or use 'single quotes'"
_SOURCES = ("path", "url", "huggingface", "synthetic")


def _check_path(text: str) -> str:
    if is_address(text):
        raise ValueError("expected a file on this machine; only a model's url and sha256 name a download")
    if any(char < " " for char in text):
        raise ValueError(f"{text!r} holds a control character: {_BACKSLASH_ADVICE}")
    try:
        os.fsencode(text)
    except UnicodeEncodeError:
        raise ValueError(f"this locale cannot spell the name {text!a}; set PYTHONUTF8=1") from None
    return text


def _check_baseline(text: str) -> str:
    return text if is_address(text) else _check_path(text)


def _check_sha256(text: str) -> str:
    if not re.fullmatch(r"[0-9a-f]{64}", digest := text.removeprefix("sha256:")):
        raise ValueError("expected 64 hexadecimal digits, as sha256sum prints them")
    return digest


def _check_choice(kind: str, value: str, choices: Collection[str]) -> str:
    if value not in choices:
        raise ValueError(f"there is no {kind} {value!r}; {suggest(value, choices)}")
    return value


def _spell_op(op: str | int) -> str | int:
    return op.upper() if isinstance(op, str) and op.upper() in OP_NAMES.values() else op


_OneOrMore = BeforeValidator(lambda value: [value] if isinstance(value, str) else value)
_Path = Annotated[Text, AfterValidator(_check_path)]
_Shape = list[Annotated[int, Field(ge=1)]]
_NameOrIndex = Text | Annotated[int, Field(ge=0)]
_Ops = Annotated[list[Annotated[_NameOrIndex, AfterValidator(_spell_op)]], _OneOrMore]

if TYPE_CHECKING:
    LimitsTable = Table
else:
    LimitsTable = create_model(
        "LimitsTable", __base__=Table, **{key.name: (int, Field(key.default, ge=1)) for key in fields(Limits)}
    )


class HubFiles(Table):
    """Files of a Hugging Face repository. A bare text stands for `repo`."""

    repo: Text
    revision: Text = "main"
    file: _Path | None = None

    @property
    def is_plural(self) -> bool:
        return self.file is None or is_pattern(self.file)

    @model_validator(mode="before")
    @classmethod
    def _expand_a_bare_repo(cls, value: Any) -> Any:
        return {"repo": value} if isinstance(value, str) else value

    @field_validator("repo")
    @classmethod
    def _check_repo(cls, value: str) -> str:
        if not re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*)?", value, re.ASCII):
            raise ValueError("expected OWNER/NAME, without the site's address")
        return value


class Wheel(Table):
    """A wheel that holds models. The tags pick one file, whichever Python does the downloading."""

    requirement: str = Field(pattern=r"^[A-Za-z0-9][\w.-]*==[\w.!+]+$")
    platform: str = Field(pattern=r"^[\w.]+$")
    python_version: str = Field(pattern=r"^\d+\.\d+$")


class Synthetic(Table):
    """The arguments of `recurrent_model`."""

    cell: Choice
    steps: int = 32
    batch: int = 1
    inputs: int = 16
    cells: int = 64


class ZooInput(Table):
    """An `InputSpec`, which checks that the keys go together. A bare text stands for `file`."""

    file: list[_Path] = Field(default_factory=list, min_length=1)
    range: list[float] | None = Field(default=None, min_length=2, max_length=2)
    mean: list[float] = Field(default_factory=list)
    std: list[float] = Field(default_factory=list)
    resize: Choice | None = None
    bgr: bool = False
    sample_rate: int | None = None

    @model_validator(mode="before")
    @classmethod
    def _expand_a_bare_file(cls, value: Any) -> Any:
        return {"file": value} if isinstance(value, str) else value

    @field_validator("file", "mean", "std", mode="before")
    @classmethod
    def _expand_one_value(cls, value: Any) -> Any:
        return value if isinstance(value, list) else [value]


class ZooTolerance(Table):
    """A `ToleranceOverride`."""

    relative: float | None = Field(default=None, ge=0)
    absolute: float | None = Field(default=None, ge=0)
    output: _NameOrIndex | None = None
    precision: Choice | None = None

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.relative is None and self.absolute is None:
            raise ValueError("a tolerance needs relative or absolute")
        if self.precision is not None:
            _check_choice("precision", self.precision, PRECISIONS)
        return self


class ZooModel(Table):
    path: _Path = ""
    url: Annotated[str, AfterValidator(check_url)] | None = Field(default=None, repr=False)
    huggingface: HubFiles | None = None
    synthetic: Synthetic | None = None
    wheel: str | None = None
    member: _Path | None = None
    sha256: Annotated[Choice, AfterValidator(_check_sha256)] | None = None
    name: Text | None = None
    tags: Annotated[list[Choice], _OneOrMore] = Field(default_factory=list)
    expected_status: Choice | dict[Choice, Choice] | None = None  # For all targets, or by target.
    require_gpu: bool | None = None
    signature: Text | None = None
    input_shapes: dict[str, _Shape] | None = None
    keep_on_cpu: _Ops = Field(default_factory=list)
    keep_fp32: _Ops = Field(default_factory=list)
    max_partitions: int | None = Field(default=None, ge=1)
    quantized_ops: bool = True
    input: ZooInput | None = None
    inputs: dict[str, ZooInput] = Field(default_factory=dict)
    tolerances: list[ZooTolerance] = Field(default_factory=list)
    baseline: Annotated[Text, AfterValidator(_check_baseline)] | None = Field(default=None, repr=False)

    @field_validator("expected_status")
    @classmethod
    def _check_status(cls, value: str | dict[str, str]) -> str | dict[str, str]:
        for target, status in ({OPENCL: value} if isinstance(value, str) else value).items():
            _check_choice("target", target, TARGETS)
            _check_choice("status", status, STATUSES)
        return value

    @model_validator(mode="after")
    def _check_source(self) -> Self:
        given = [key for key in _SOURCES if getattr(self, key)]
        if len(given) != 1:
            found = f", not {' and '.join(given)}" if given else ""
            raise ValueError(f"a model needs exactly one of {', '.join(_SOURCES)}{found}")
        if self.wheel is not None and (not self.path or self.member):
            raise ValueError("a model in a wheel is named by path alone")
        if self.synthetic and self.member:
            raise ValueError("a synthetic model has no member")
        if (self.url or self.wheel is not None) and self.sha256 is None:
            raise ValueError("the model is downloaded, so it needs a sha256, as sha256sum prints it")
        if self.huggingface and self.huggingface.is_plural and self.sha256:
            raise ValueError("a sha256 fits one file only; to pin several, give a commit as the revision")
        return self


class ZooFile(Table):
    name: Text | None = None
    include: Annotated[list[_Path], _OneOrMore] = Field(default_factory=list)
    matrix: Matrix = Matrix()
    run: RunDefaults = RunDefaults()
    schedule: Timetable | None = None
    gate: GateSettings = GateSettings()
    limits: LimitsTable = LimitsTable()
    wheels: dict[str, Wheel] = Field(default_factory=dict)
    models: list[ZooModel] = Field(default_factory=list)

    @field_validator("matrix")
    @classmethod
    def _check_matrix(cls, matrix: Matrix) -> Matrix:
        for target in matrix.targets or ():
            _check_choice("target", target, TARGETS)
        for profile in matrix.profiles or ():
            _check_choice("profile", profile, (*PROFILES, LITERT_PROFILE))
        for precision in matrix.precisions or ():
            _check_choice("precision", precision, PRECISIONS)
        return matrix

    @field_validator("run")
    @classmethod
    def _check_run(cls, run: RunDefaults) -> RunDefaults:
        if run.schedule is not None:
            _check_choice("schedule", run.schedule, SCHEDULES)
        return run

    @model_validator(mode="after")
    def _check_models(self) -> Self:
        if not self.models and not self.include:
            raise ValueError('there are no models: add a [[models]] table, or include = ["other.toml"]')
        named = set()
        for number, model in enumerate(self.models):
            if model.wheel is not None and model.wheel not in self.wheels:
                advice = suggest(model.wheel, self.wheels)
                raise ValueError(f"models[{number}].wheel: [wheels] lacks {model.wheel!r}; {advice}")
            if model.name and (model.name, model.signature) in named:
                raise ValueError(f"models[{number}].name: two models are named {model.name!r}; rename one")
            named.add((model.name, model.signature))
        return self


def read_zoo_file(path: Path) -> ZooFile:
    """Fetches nothing, and leaves `include` unread."""
    try:
        text = path.read_text(encoding="utf-8-sig")
        if "\0" in text:
            raise UnicodeError  # UTF-16 without a byte order mark.
        file = ZooFile.model_validate(tomllib.loads(text))
        Limits(**file.limits.model_dump())
    except OSError as error:
        raise UsageError(f"cannot read the zoo file {path}: {error.strerror}") from error
    except UnicodeError as error:
        raise UsageError(f"{path} is not UTF-8, which TOML requires: save it as UTF-8") from error
    except tomllib.TOMLDecodeError as error:
        raise UsageError(f"{path} is not valid TOML: {error}{_toml_advice(text, error)}") from error
    except ValidationError as error:
        raise UsageError(f"{path}: {list_faults(error, ZooFile)}") from error
    except (UsageError, RecursionError) as error:
        raise UsageError(f"{path}: {error}") from error
    return file


def salvage_webhook(path: Path) -> str:
    """`gate.webhook` of a file that `read_zoo_file` may refuse. Empty if not even its line can be read."""
    try:
        text = path.read_text("utf-8-sig", errors="replace") if path.is_file() else ""
    except OSError:
        return ""
    pieces, header = [text], ""
    for line in text.splitlines():
        if line.lstrip().startswith("["):
            header = line
        elif "webhook" in line:
            pieces.append(f"{header}\n{line}")
    for piece in pieces:
        with suppress(ValueError, RecursionError):
            match tomllib.loads(piece):
                case {"gate": {"webhook": str(webhook)}}:
                    return webhook
    return ""


def _toml_advice(text: str, error: tomllib.TOMLDecodeError) -> str:
    """Looks at the line, but does not quote it: it may hold a secret."""
    number = re.search(r"at line (\d+)", str(error))
    line = text.rstrip().split("\n")[int(number[1]) - 1 if number else -1 :][:1]
    for sign, advice in (
        (r'"[^"]*\\', _BACKSLASH_ADVICE),
        (r"^```", "remove the Markdown fence"),
        (r"[‘’“”]", "use straight quotes"),
        (r"[\xa0\u200b\ufeff\u3000]", "the line holds an invisible character or a non-breaking space"),
        (r"^\s*\[models\]", "each model starts with [[models]]"),
        (r"=\s*(True|False|TRUE|FALSE)\b", "write true or false"),
        (r"^\s*\w+\s*:", "write key = value"),
        (r"""^[^"']*=\s*\[?[^\s"'\[{\d](?!rue|alse)""", "text needs quotes"),
    ):
        if line and re.search(sign, line[0]):
            return f"; {advice}"
    return ""
