"""The custom GRU op, time-major, with its state as a plain input and output.

[r, u] = sigmoid(Wg·[x, h] + bg);  c = tanh(Wc·[x, r∘h] + bc);  h' = (1 − u)∘c + u∘h
"""

from __future__ import annotations

from collections.abc import Sequence

from tflgpu_core.graph._expr import Array, Expr, call
from tflgpu_core.graph._loops import scan
from tflgpu_core.ops._activations import sigmoid
from tflgpu_core.ops._op import Op
from tflgpu_core.ops._registry import lowers
from tflgpu_core.ops.recurrent._roles import check_counts, check_shape, check_type, shape_of
from tflgpu_core.ops.recurrent._sequences import split_columns

_ROLES = ("input", "input state", "gate weights", "gate bias", "candidate weights", "candidate bias")


@lowers("UNIDIRECTIONAL_SEQUENCE_GRU", custom=True)
def unidirectional_sequence_gru(op: Op) -> Sequence[Expr]:
    _check(op)
    builder = op.builder
    x, initial, gate_weights, gate_bias, candidate_weights, candidate_bias = op.inputs()
    inputs, units = x.shape[2], initial.shape[1]
    weights = builder.transpose(builder.concat([gate_weights, candidate_weights], 0), (1, 0))
    input_weights = builder.slice_axis(weights, 0, range(inputs))
    from_input = builder.matmul(x, input_weights) + builder.concat([gate_bias, candidate_bias], 0)

    def share(hidden: Expr, from_input: Array, columns: range) -> Expr:
        recurrent = builder.slice(weights, [range(inputs, inputs + units), columns])
        return builder.slice_axis(from_input, 1, columns) + builder.matmul(builder.compute(hidden), recurrent)

    def step(carried: Sequence[Array], slices: Sequence[Array]) -> tuple[list[Expr], list[Expr]]:
        (hidden,), (from_input,) = carried, slices
        gates = builder.compute(sigmoid(share(hidden, from_input, range(2 * units))))
        reset, update = split_columns(builder, gates, 2)
        candidate = call("tanh", share(reset * hidden, from_input, range(2 * units, 3 * units)))
        hidden = builder.compute((1 - update) * candidate + update * hidden)
        return [hidden], [hidden]

    (final,), (outputs,) = scan(builder, step, [initial], [builder.compute(from_input)])
    return outputs, final


def _check(op: Op) -> None:
    time, batch, inputs = shape_of(op, 0, _ROLES[0], 3)
    units = shape_of(op, 1, _ROLES[1], 2)[1]
    depth = inputs + units
    shapes = (time, batch, inputs), (batch, units), (2 * units, depth), (2 * units,), (units, depth), (units,)
    for position, shape in enumerate(shapes):
        check_shape(op, position, _ROLES[position], shape)
        check_type(op, position, _ROLES[position], "FLOAT32")
    check_counts(op, (6,), 2)
