"""Takes a file as far as it goes without native code: to OpenCL source, CPU segments and test inputs."""

import random
from unittest import mock

from fuzz.mutate import mutate
from fuzz.seeds import pick
from tflgpu_core.errors import InterpreterError, InvalidModelError, TflgpuError, UsageError
from tflgpu_core.inputs.steps import make_steps
from tflgpu_core.limits import Limits
from tflgpu_core.options import PlanOptions
from tflgpu_core.planning.litert.profile import predict
from tflgpu_core.planning.litert_check import LiteRtCheck
from tflgpu_core.planning.plan import make_plan
from tflgpu_core.planning.transform import transform
from tflgpu_core.targets.opencl.codegen.generate import generate
from tflgpu_core.targets.opencl.fallback import cut_out
from tflgpu_core.tflite.reader import read_model
from tflgpu_core.validation.reference import edit_for_reference
from tflgpu_kernels.schedules.kernel import DeviceTraits
from tflgpu_kernels.schedules.render import link

# So low that any slow or large run shows work that no limit counts.
LIMITS = Limits(
    ops=10_000,
    tensor_bytes=16 << 20,
    activation_bytes=64 << 20,
    description_bytes=1 << 20,
    constant_bytes=64 << 20,
    constant_work=1 << 28,
)
_TARGETS = [
    DeviceTraits("cpu", True, 2, 8, 4096, 1 << 20, False),
    DeviceTraits("gpu", False, 80, 1, 1024, 48 << 10, True),
]


def mutant(number):
    rng = random.Random(number)
    return mutate(rng, pick(rng))


def _predict(plan):
    """Whatever has a plan has a prediction, so no error of ours is an answer here."""
    try:
        prediction = predict(plan, "fp16")
    except TflgpuError as error:
        raise AssertionError("the profile litert refused a model that has a plan") from error
    assert len(prediction.ops) == len(plan.ops) and "\n" not in prediction.fault


def verdict(content):
    """Raises only where our own code is at fault."""
    try:
        model = read_model(content, LIMITS)
        # LiteRT is native code, so chance stands in for its opinion of an odd op.
        with mock.patch.object(LiteRtCheck, "_ask", return_value=sum(content) % 3 == 0):
            make_plan(model, PlanOptions(profile="classic"))
            plan = make_plan(model)
        target, precision = _TARGETS[(choice := sum(content)) % 2], ("fp32", "fp16")[choice // 2 % 2]
        _predict(plan)
        transformed = transform(plan)
        transformed.describe()
        codes = [generate(graph, target, precision) for graph in transformed.graphs]
        link([call.kernel for code in codes for call in code.calls], target)
        for segment in plan.segments:
            if not segment.on_gpu:
                cut_out(plan, segment, plan.edit())
    except (InvalidModelError, InterpreterError):
        return "invalid"
    except UsageError as error:
        if "external_buffer" not in str(error):
            raise
        return "error"
    try:
        make_steps(plan, 0, 1)
        edit_for_reference(plan).standalone()
    except TflgpuError:
        return "no_reference"
    return "compiled" if plan.coverage.gpu_ops else "cpu_only"
