"""From a file to a model that is ready to run, or to a file that a GPU delegate runs."""

from __future__ import annotations

import contextlib
from collections.abc import Mapping

from tflgpu_core._compiled_model import CompiledModel
from tflgpu_core.conversion.proof.setting import ProofSetting
from tflgpu_core.conversion.result import Conversion
from tflgpu_core.errors import DeviceError, UsageError
from tflgpu_core.limits import Limits
from tflgpu_core.ops.custom import register_custom_op as register_custom_op
from tflgpu_core.options import (
    LITERT_PROFILE,
    MAX_CONVERTED_OPS,
    TUNE_SECONDS,
    BuildOptions,
    ConvertOptions,
    InputShapes,
    OpChoice,
    PlanOptions,
)
from tflgpu_core.targets.opencl.runtime.devices import choose_device
from tflgpu_core.targets.opencl.target import OpenCl
from tflgpu_core.tflite.reader import ModelSource, open_model, read_model


def compile_model(
    model: ModelSource,
    profile: str = "full",
    precision: str = "fp32",
    *,
    device: str | int | None = None,
    schedule: str | None = None,
    signature: str | None = None,
    input_shapes: InputShapes | None = None,
    keep_on_cpu: OpChoice = (),
    max_partitions: int | None = None,
    quantized_ops: bool = True,
    keep_fp32: OpChoice = (),
    tune: bool | float = False,
    limits: Mapping[str, int] | None = None,
) -> CompiledModel:
    """Compiles a .tflite file, given as a path or as bytes. Ops that cannot go to the device run in LiteRT.

    Args:
        profile: "full" for all that the engine can run; "classic" for what the stock 2021 delegate would.
        precision: "fp32", or "fp16" to store weights and activations as halves.
        device: An index from `tflgpu devices`, "gpu", "cpu", or part of a name. By default the first
            that works; a warning names each broken GPU or driver that was passed over.
        schedule: "cpu" or "gpu" to force one. By default the device's type decides.
        signature: The one that `run` runs. By default subgraph 0.
        input_shapes: Shapes by input name, or one per input. By default the file's own.
        keep_on_cpu: Op names, such as "SOFTMAX", and node indices that must stay off the device.
        max_partitions: How many partitions to delegate, largest first. By default all; for "classic", 1.
        quantized_ops: False leaves ops on quantised activations to the CPU.
        keep_fp32: Op names and node indices that keep float32 under the precision "fp16".
        tune: Seconds to spend on a search for faster kernels, or True for 60. Winners are stored, and
            0 uses those without searching. False gives the default kernels.
        limits: Changes to the bounds on what a file may ask for, such as {"ops": 10_000}.
    """
    if not isinstance(tune, int | float) or not tune >= 0:
        raise UsageError(f"tune is True, False or a number of seconds, not {tune!r}")
    tune_seconds = None if tune is False else TUNE_SECONDS if tune is True else float(tune)
    options = BuildOptions(precision, schedule, tune_seconds)
    bounds = Limits.of(limits)
    (content, path), chosen = open_model(model, bounds), choose_device(device)
    largest = chosen.max_allocation_bytes
    choices = PlanOptions(
        profile, signature, input_shapes, keep_on_cpu, max_partitions, quantized_ops, keep_fp32, largest
    )
    return CompiledModel(OpenCl(chosen, options), content, path, bounds, choices)


def convert_model(
    model: ModelSource,
    profile: str = LITERT_PROFILE,
    precision: str = "fp32",
    *,
    signature: str | None = None,
    input_shapes: InputShapes | None = None,
    adapt_io: bool = False,
    max_ops: int = MAX_CONVERTED_OPS,
    seed: int = 0,
    timeout: float = ProofSetting.timeout_seconds,
    limits: Mapping[str, int] | None = None,
) -> Conversion:
    """Rewrites a .tflite file, given as a path or as bytes, so that a GPU delegate runs all of it correctly.

    Writes nothing. The result's `content` is the new file, or None if no file was proved equal.

    Args:
        profile: "litert" for LiteRT's GPU accelerator; "classic" for the stock 2021 delegate.
        precision: That in which the app will run it: "fp32", or "fp16", which is the accelerator's default.
        signature: The one that `input_shapes` are for. Every signature is converted.
        input_shapes: Shapes by input name, or one per input. By default the file's own.
        adapt_io: Lets inputs and outputs change: int64 to int32, and a rank above 4 to 4.
        max_ops: The most ops that may stand for one op, which limits unrolling.
        seed: For the inputs of the proof.
        timeout: Seconds for each step of the proof.
        limits: Changes to the bounds on what a file may ask for, such as {"ops": 10_000}.
    """
    # Here, so that `compile_model` need not load the converter or the accelerator.
    from tflgpu_core.conversion.convert import convert
    from tflgpu_core.targets.litert_gpu.target import find_adapter

    options = ConvertOptions(profile, precision, signature, input_shapes, adapt_io, max_ops)
    parsed, adapter = read_model(model, Limits.of(limits)), None
    with contextlib.suppress(DeviceError):  # The result then says that only the CPU's proof was done.
        adapter = find_adapter() if profile == LITERT_PROFILE else None
    return convert(parsed, options, ProofSetting(adapter, seed, timeout_seconds=timeout))
