"""A model of a zoo, on this machine's disk."""

from dataclasses import dataclass, field, replace
from pathlib import Path

from tflgpu_core.errors import InvalidModelError, UsageError
from tflgpu_core.inputs.spec import InputSpec
from tflgpu_core.limits import Limits
from tflgpu_core.options import PlanOptions
from tflgpu_core.planning.plan import Plan, make_plan
from tflgpu_core.tflite.reader import read_model
from tflgpu_core.validation.tolerances import ToleranceOverride
from tflgpu_flows.config.settings import InputShapes

SHAPES_OPTION = "input_shapes (--input-shape)"


@dataclass(frozen=True)
class Baseline:
    """The float original of a model. It has either a file or a problem."""

    origin: str  # How tables and messages name it.
    path: Path | None = None
    sha256: str | None = None
    problem: tuple[str, str] | None = None


@dataclass(frozen=True)
class Entry:
    name: str
    path: Path
    sha256: str | None = None
    options: PlanOptions = field(default_factory=PlanOptions)
    inputs: tuple[InputSpec, ...] = ()
    tolerances: tuple[ToleranceOverride, ...] = ()
    tags: tuple[str, ...] = ()
    expected_status: str | dict[str, str] | None = None  # For all targets, or by target.
    require_gpu: bool | None = None  # None leaves it to the run.
    limits: Limits = field(default_factory=Limits)
    origin: str | None = None  # Where it came from, if `path` is only a copy.
    may_be_bundle: bool = False  # Whether it is a `.task` file that was not taken apart.
    problem: tuple[str, str] | None = None  # The status and message of a model that could not be had.
    baseline: Baseline | None = None

    @property
    def signature(self) -> str | None:
        return self.options.signature

    @property
    def input_shapes(self) -> InputShapes:
        """The shapes that were given by name."""
        shapes = self.options.input_shapes
        return shapes if isinstance(shapes, dict) else {}

    def input_names(self) -> dict[str, int]:
        """With their tensors. A model that cannot be read has none, and its row will say why."""
        try:
            model = read_model(self.path, self.limits)
            return model.input_names(model.entry(self.signature))
        except (InvalidModelError, UsageError):
            return {}

    def with_options(self, options: PlanOptions) -> "Entry":
        """Lays a command's options over the entry's own."""
        return replace(self, options=self.options | options)

    def make_plan(self) -> Plan:
        """Reads the model under the entry's limits, and plans it."""
        model = read_model(self.path, self.limits)
        try:
            return make_plan(model, self.options)
        except InvalidModelError as error:
            if not self.options.input_shapes:
                raise
            try:
                make_plan(model, replace(self.options, input_shapes=None))
            except InvalidModelError:
                raise error from None
            raise UsageError(f"the sizes in {SHAPES_OPTION} do not fit the model: {error}") from error
