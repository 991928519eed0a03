"""A profile narrows what the engine can run to what some delegate would."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from tflgpu_core.ops.classic.checks import is_quantized_op
from tflgpu_core.ops.classic.table import judge
from tflgpu_core.ops.classic.view import widens_half_weights
from tflgpu_core.ops.op import Op


@dataclass(frozen=True)
class Profile:
    judge: Callable[[Op], tuple[Sequence[str], Sequence[str]]]  # An op's refusals and its hazards.
    is_quantized: Callable[[Op], bool]  # Whether `quantized_ops=False` keeps an op on the CPU.
    max_partitions: int | None
    partitions_as_stock: bool
    in_integers: bool  # Whether 8-bit ops compute as on the CPU. The stock delegate imitates them in float.


def _has_quantized_activations(op: Op) -> bool:
    return any(
        tensor.quantization is not None and not op.scope.is_static(tensor.index) for tensor in op.tensors
    )


def _is_quantized_for_stock(op: Op) -> bool:
    return is_quantized_op(op) and not widens_half_weights(op.scope, op.operator)


PROFILES = {
    "full": Profile(
        lambda op: ((), ()),
        _has_quantized_activations,
        max_partitions=None,
        partitions_as_stock=False,
        in_integers=True,
    ),
    "classic": Profile(
        judge, _is_quantized_for_stock, max_partitions=1, partitions_as_stock=True, in_integers=False
    ),
}
