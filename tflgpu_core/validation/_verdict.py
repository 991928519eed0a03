"""Decides whether a compiled model agrees with the CPU."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from tflgpu_core._errors import UsageError
from tflgpu_core.planning._plan import Plan
from tflgpu_core.runtime._compiled import CompiledModel
from tflgpu_core.validation._compare import TOLERANCES, Comparison
from tflgpu_core.validation._dataflow import has_quantized_activations
from tflgpu_core.validation._end_to_end import validate_end_to_end
from tflgpu_core.validation._op_by_op import validate_op_by_op
from tflgpu_core.validation._reference import Reference
from tflgpu_core.validation._trial import Trial, Verdict
from tflgpu_kernels._formula import NDArray

__all__ = ["Comparison", "Verdict", "validate"]


def validate(
    compiled: CompiledModel,
    plan: Plan,
    inputs: Sequence[NDArray],
    references: Sequence[Reference],
    *,
    precision: str,
    recompile: Callable[[Plan], CompiledModel],
) -> Verdict:
    """Compares the first run after a reset. `recompile` builds another plan as `compiled` was built."""
    if not references:
        raise UsageError("validation needs at least one CPU reference")
    if precision not in TOLERANCES:
        raise UsageError(f"there is no tolerance for the precision {precision!r}")
    compiled.reset()
    trial = Trial(plan, inputs, compiled.run(list(inputs)), references, TOLERANCES[precision], recompile)
    return (
        validate_op_by_op(trial) if has_quantized_activations(plan.subgraph) else validate_end_to_end(trial)
    )
