"""Ways to break the compiler. Each gives a function that plants the fault with a `monkeypatch`."""

import copy
import re
from dataclasses import replace

import numpy as np

from judging import plant_in_lowering, replace_lowering
from tflgpu_core.graph.expr import select
from tflgpu_core.ops import convolution
from tflgpu_core.ops.op import Op
from tflgpu_core.ops.registry import DEFINITIONS
from tflgpu_core.passes import pipeline
from tflgpu_core.targets.opencl.runtime import program as program_module
from tflgpu_core.targets.opencl.sharing import Sharing
from tflgpu_core.tflite.model import ABSENT


def wrong_result(name, change):
    return lambda monkeypatch: plant_in_lowering(monkeypatch, name, change)


def off_by_one(name, output=None):
    """In the exact lowering of every op of that name, or of the one with that output."""

    def plant(monkeypatch):
        right = DEFINITIONS[False, name]

        def wrong(op):
            y, kernel_set = right.exactly(op)
            is_hit = output is None or op.output().name == output
            return (select(y < np.iinfo(y.dtype).max, y + 1, y) if is_hit else y), kernel_set

        monkeypatch.setitem(DEFINITIONS, (False, name), replace(right, exactly=wrong))

    return plant


def misread(name, edit):
    """The lowering sees `edit(operator)` in the op's place."""
    return lambda monkeypatch: replace_lowering(
        monkeypatch, name, lambda right, op: right(Op(edit(op.operator), op.scope))
    )


def wrong_options(name, **values):
    def edit(operator):
        options = copy.copy(operator.options)
        assert all(getattr(options, field) != value for field, value in values.items())
        vars(options).update(values)
        return replace(operator, options=options)

    return misread(name, edit)


def dropped_input(name, position):
    return misread(
        name,
        lambda op: replace(
            op, inputs=tuple(ABSENT if at == position else i for at, i in enumerate(op.inputs))
        ),
    )


def swapped_inputs(name, first, second):
    def edit(operator):
        inputs = list(operator.inputs)
        inputs[first], inputs[second] = inputs[second], inputs[first]
        return replace(operator, inputs=tuple(inputs))

    return misread(name, edit)


def swapped_channels(name):
    """The first two of the result."""

    def wrong(right, op):
        builder = op.builder
        y = builder.compute(right(op))
        axis = y.rank - 1
        parts = range(1, 2), range(1), range(2, y.shape[axis])
        return builder.concat([builder.slice_axis(y, axis, part) for part in parts], axis)

    return lambda monkeypatch: replace_lowering(monkeypatch, name, wrong)


def zeroed_input(name, position):
    """Of a join."""

    def wrong(right, op):
        parts = [op.builder.compute(op.input(at) * (at != position)) for at in range(len(op.operator.inputs))]
        return op.builder.concat(parts, op.operator.options.axis)

    return lambda monkeypatch: replace_lowering(monkeypatch, name, wrong)


def ignored_condition(name):
    return lambda monkeypatch: replace_lowering(monkeypatch, name, lambda right, op: op.input(1) * 1)


def lowered_as(name, other):
    (lowering,) = (each.lowering for key, each in DEFINITIONS.items() if key[1] == other)
    return lambda monkeypatch: replace_lowering(monkeypatch, name, lambda right, op: lowering(op))


def shifted_padding(name):
    def wrong(right, op):
        make = convolution.make_window
        convolution.make_window = lambda *args: replace(make(*args), before=(0, 0))
        try:
            return right(op)
        finally:
            convolution.make_window = make

    return lambda monkeypatch: replace_lowering(monkeypatch, name, wrong)


def stale_state(monkeypatch):
    monkeypatch.setattr(Op, "update", lambda *_: None)


def unreset_state(monkeypatch):
    reset = program_module.Program.reset

    def only_at_first(program):
        if not hasattr(program, "started"):
            program.started = True
            reset(program)

    monkeypatch.setattr(program_module.Program, "reset", only_at_first)
    monkeypatch.setattr(Sharing, "forget", lambda _: None)


def wrong_pass(name, change):
    """`change` is applied to each node that the pass makes."""

    def plant(monkeypatch):
        passes = list(pipeline._PASSES)
        right = passes[at := pipeline.PASS_NAMES.index(name)]
        passes[at] = lambda node, context: (made := right(node, context)) and change(made)
        monkeypatch.setattr(pipeline, "_PASSES", tuple(passes))

    return plant


def scale_weights(kind, factor):
    def change(node):
        if node.kind != kind:
            return node
        x, weights, *others = node.inputs
        scaled = replace(weights, data=(weights.data * factor).astype(weights.dtype))
        return replace(node, inputs=(x, scaled, *others))

    return change


def shift_window(node):
    window = node.primitive.window
    moved = replace(window, before=(window.before[0] - 1, window.before[1]))
    return replace(node, primitive=replace(node.primitive, window=moved))


def wrong_kernel_text(pattern, replacement):
    """Ahead of the cache of binaries, which must not learn a wrong one for the right source."""

    def plant(monkeypatch):
        built = program_module.built
        monkeypatch.setattr(
            program_module,
            "built",
            lambda context, source, **options: built(
                context, re.sub(pattern, replacement, source), **options
            ),
        )

    return plant
