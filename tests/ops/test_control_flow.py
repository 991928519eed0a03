import numpy as np
import pytest

from engines import transform_wholly
from host_tester import error_test, refusal_test
from loops import (
    assign,
    handle,
    if_,
    is_positive,
    keras_lstm,
    read,
    repeat,
    set_item,
    update_item,
    variables,
    while_,
)
from models import ModelBuilder
from stateful import stepping_test
from tester import assert_close, random_input
from tflgpu_core import compile_model
from tflgpu_core.graph.ir import Loop
from tflgpu_core.options import PlanOptions
from tflgpu_core.planning.placement import STATE_ON_CPU
from tflgpu_core.planning.plan import make_plan
from tflgpu_core.tflite.interpreter import CpuRunner
from tflgpu_core.tflite.reader import read_model


def decay(g, x):
    return g.op("TANH", g.op("MUL", x, 0.9))


def halve_until_small(m, x=None):
    def is_large(g, x, _):
        return g.op("GREATER", g.op("REDUCE_MAX", g.op("ABS", x), [0]), 3.0, dtype="bool")

    initial = [x or m.input((3,)), m.constant(0)]
    return while_(m, initial, is_large, lambda g, x, n: [g.op("MUL", x, 0.9), g.op("ADD", n, 1)])


def length_from_input(m):
    def step(g, i, n, items, x):
        x = decay(g, x)
        return g.op("ADD", i, 1), n, set_item(g, items, i, x), x

    initial = [m.constant(0), m.input((), "int32"), m.input((9, 3)), m.input((3,))]
    return while_(m, initial, lambda g, i, n, *_: g.op("LESS", i, n, dtype="bool"), step)


def nested(m, inner):
    def step(g, i, total, rows):
        return inner(g, g.op("ADD", total, g.op("GATHER", rows, i), shape=(3,)))[0], rows

    return repeat(m, 4, [m.input((3,)), m.input((4, 3))], step)[0]


def written_at(position, reads_list=False):
    def step(g, i, items, x):
        x = decay(g, g.op("ADD", x, g.op("GATHER", items, 0)) if reads_list else x)
        return update_item(g, items, position(g, i), x), x

    return lambda m: repeat(m, 4, [m.input((6, 3)), m.input((3,))], step)


def per_step(function, shape):
    """Work on one step's input alone, which is hoisted out of the loop."""

    def step(g, i, total, rows):
        y = function(g, g.op("GATHER", rows, g.op("SUB", 2, i), axis=1))
        return g.op("ADD", decay(g, total), g.op("MEAN", g.op("RESHAPE", y, [-1]), [0])), rows

    return lambda m: repeat(m, 3, [m.input((2,)), m.input((shape[0], 3, *shape[1:]))], step)[0]


def convolve(g, x):
    return g.op(
        "CONV_2D", x, g.random((3, 3, 3, 3)), g.random((3,)), fused_activation_function="RELU_N1_TO_1"
    )


def branches(m, condition=None):
    x = m.input((2, 3))
    return if_(
        m,
        condition or is_positive(m, x),
        [x],
        lambda g, x: [decay(g, x), x],
        lambda g, x: [g.op("NEG", x), x],
        [x, x],
    )


def loop_that_ends_only_in_its_branch(m):
    def grow(g, x):
        return while_(
            g, [x], lambda g, x: g.op("LESS", x, 50.0, dtype="bool"), lambda g, x: g.op("MUL", x, 2.0)
        )

    x = m.input((1,))
    return if_(m, is_positive(m, x), [x], grow, lambda g, x: g.op("ABS", x), [x])


def stream(m, dtype="float32", quant=None):
    """A ring buffer. Its old contents are an output too."""
    x = m.input((2, 5), dtype, quant=quant)
    like = m.tensor((3, 5), dtype, quant=quant)
    state = handle(m, *variables(m, like))
    old = read(m, state, like)
    window = m.op("CONCATENATION", old, x, shape=(5, 5))
    assign(m, state, m.op("SLICE", window, [2, 0], [3, 5], shape=(3, 5)))
    return window, old, read(m, state, like)


def swap_variables(m):
    x = m.input((4,))
    first, second = (handle(m, name) for name in variables(m, x, x))
    a, b = read(m, first, x), read(m, second, x)
    assign(m, first, b)
    assign(m, second, a)
    return m.op("ADD", a, x)


def accumulate(g, state, x):
    total = g.op("ADD", decay(g, read(g, state, x)), x, shape=x.shape)
    assign(g, state, total)
    return total


def variable_in_loop(m):
    x = m.input((4,))
    state = handle(m, *variables(m, x))
    return repeat(m, 3, [x, state], lambda g, _, x, state: [accumulate(g, state, x), state])[0], read(
        m, state, x
    )


def variable_in_branch(m):
    x = m.input((4,))
    (name,) = variables(m, x)
    if_(m, is_positive(m, x), [x], lambda g, x: accumulate(g, handle(g, name), x), decay, [x])
    return read(m, handle(m, name), x)


def first_set_in_loop(m):
    def step(g, _, x):
        assign(g, handle(g, "last"), x)
        return [decay(g, x)]

    x = m.input((4,))
    return *repeat(m, 3, [x], step), read(m, handle(m, "last"), x)


def only_assigns(m):
    """Every result of the loop and of the branch is known at compile time, but they still have work to do."""
    x = m.input((4,))
    total, given = (handle(m, name) for name in variables(m, x, x))
    assign(m, given, x)

    def add(g, total, given):
        accumulate(g, total, read(g, given, x))
        return total, given

    repeat(m, 3, [total, given], lambda g, _, *handles: add(g, *handles))
    if_(m, m.constant(True), [total, given], add, add, [total, given])
    return read(m, total, x)


def cell_in_loop(m):
    def step(g, _, x):
        weights = [g.random((3, 3)), g.random((3, 3)), g.random((3,))]
        return [g.op("RNN", x, *weights, g.variable((2, 3)), fused_activation_function="TANH")]

    return repeat(m, 3, [m.input((2, 3))], step)


def growing(m, steps=3):
    return repeat(m, steps, [m.input((2,))], lambda g, _, x: [g.op("CONCATENATION", x, decay(g, x))])


ON_DEVICE = {
    "Keras LSTM": keras_lstm,
    "too large for one kernel": lambda m: keras_lstm(m, steps=3, batch=24, cells=144),
    "until small": halve_until_small,
    "length from an input": length_from_input,
    "counted in counted": lambda m: nested(m, lambda g, x: repeat(g, 3, [x], lambda g, _, x: [decay(g, x)])),
    "uncounted in counted": lambda m: nested(m, halve_until_small),
    "swapped values": lambda m: repeat(
        m, 3, [m.input((5,)), m.input((5,))], lambda g, _, a, b: [b, decay(g, a)]
    ),
    "convolution": lambda m: repeat(m, 2, [m.input((1, 4, 4, 3))], lambda g, _, x: [convolve(g, x)]),
    "softmax": lambda m: repeat(m, 2, [m.input((2, 9))], lambda g, _, x: [g.op("SOFTMAX", x, beta=3.0)]),
    "branches": branches,
    "a loop that ends only in its branch": loop_that_ends_only_in_its_branch,
    "stream": stream,
    "swapped variables": swap_variables,
    "variable in a loop": variable_in_loop,
    "variable in a branch": variable_in_branch,
}
ON_HOST = {
    "Keras LSTM with updates": lambda m: keras_lstm(m, write=update_item),
    "one step": lambda m: keras_lstm(m, steps=1),
    "no step": lambda m: m.op("NEG", *repeat(m, 0, [m.input((3,))], lambda g, _, x: [decay(g, x)])),
    "list written backwards": written_at(lambda g, i: g.op("SUB", 4, i)),
    "item written twice": written_at(lambda g, i: g.op("FLOOR_DIV", i, 2)),
    "list that is also read": written_at(lambda g, i: i, reads_list=True),
    "hoisted convolution": per_step(convolve, (2, 4, 4, 3)),
    "hoisted pool": per_step(
        lambda g, x: g.op("MAX_POOL_2D", x, filter_width=2, filter_height=2), (2, 4, 4, 3)
    ),
    "hoisted joins": per_step(
        lambda g, x: g.op("PAD", g.op("CONCATENATION", x, g.random((1, 5))), [[1, 0], [0, 2]]), (2, 5)
    ),
    "running sum, which is not hoisted": per_step(lambda g, x: g.op("CUMSUM", x, 1), (2, 5)),
    "the counter as a number": lambda m: repeat(
        m, 4, [m.input((3,))], lambda g, i, x: [g.op("ADD", decay(g, x), g.op("CAST", i, dtype="float32"))]
    ),
    "a value set to a constant": lambda m: repeat(
        m, 2, [m.input((2,)), m.input((2,))], lambda g, _, a, b: [g.op("ADD", a, b), g.random((2,))]
    ),
    "a shape that grows": growing,
    "a known branch": lambda m: branches(m, m.constant(False)),
    "quantised stream": lambda m: stream(m, "int8", (0.1, -7)),
    "a variable first set in a loop": first_set_in_loop,
    "calls that only assign": only_assigns,
}
test_on_host = stepping_test(ON_DEVICE | ON_HOST)
test_on_device = stepping_test(ON_DEVICE, on_device=True)


def recursive(m):
    g = m.subgraph()
    flag = g.input((), "bool")
    options = {"then_subgraph_index": g.index, "else_subgraph_index": g.index}
    g.finish(g.op("IF", flag, flag, **options))
    flag = m.input((), "bool")
    return m.op("IF", flag, flag, **options)


def reshaped_variable(m):
    x = m.input((4,))
    assign(m, handle(m, *variables(m, x)), m.op("CONCATENATION", x, x))
    return x


test_errors = error_test(
    {
        "its condition must be a single bool": lambda m: while_(m, [m.input((2,))], decay, decay),
        "its body has 2 and gives 1": lambda m: repeat(m, 2, [m.input((2,))], lambda g, *_: []),
        "changes the type of input 1": lambda m: repeat(
            m, 2, [m.input((2,))], lambda g, i, x: [g.op("NEG", i)]
        ),
        "refers to subgraph 9": lambda m: m.op("WHILE", m.input((2,)), cond_subgraph_index=9),
        "subgraph 1 calls itself": recursive,
    }
)
test_refusals = refusal_test(
    {
        "op 1 (UNIQUE) of subgraph 2 is refused": lambda m: repeat(
            m, 2, [m.input((2,))], lambda g, _, x: g.op("UNIQUE", x, outputs=2)[:1]
        ),
        "must keep each value's shape": lambda m: while_(
            m, [m.input((2,))], is_positive, lambda g, x: g.op("CONCATENATION", x, x)
        ),
        "to replace one item of a list": lambda m: while_(
            m,
            [m.input((4, 2)), m.input((), "int32")],
            lambda g, x, _: is_positive(g, x),
            lambda g, x, i: [set_item(g, x, i, g.random((2,)), skip=2), g.op("ADD", i, 1)],
        ),
        "must give the same shapes": lambda m: if_(
            m, m.input((), "bool"), [x := m.input((2,))], decay, lambda g, x: g.op("CONCATENATION", x, x), [x]
        ),
        "assigned on the device before it is read": lambda m: read(m, handle(m, "unset"), m.input((2,))),
        "its body must have no variable tensor": cell_in_loop,
        "must keep its type and shape": reshaped_variable,
    }
)


def test_a_loop_is_lowered_once_with_its_input_projection_in_front():
    sizes = []
    for steps in (5, 500):
        m = ModelBuilder()
        (graph,) = transform_wholly(m.build(*keras_lstm(m, steps))).graphs
        (loop,) = (node for node in graph.nodes if isinstance(node, Loop))
        assert loop.steps == steps
        assert [node.kind for node in loop.body.nodes] == ["matmul", "map", "map"]
        sizes.append(graph.count_nodes())
    assert sizes[0] == sizes[1]


@pytest.mark.parametrize(("sizes", "kind"), [({}, "loop"), ({"batch": 24, "cells": 144}, "matmul")])
def test_a_loop_is_one_kernel_only_while_its_steps_are_small(m, device, rng, sizes, kind):
    content = m.build(*keras_lstm(m, steps=3, **sizes))
    model = compile_model(content, precision="fp16", device=device.index, schedule="gpu")
    graph = read_model(content).subgraphs[0]
    inputs = [random_input(graph.tensors[index], rng) for index in graph.inputs]
    for actual, expected in zip(model.run(inputs), CpuRunner(content, "builtin", 1).run(inputs), strict=True):
        assert_close(actual, expected, tolerance=4e-3)
    assert ("loop_" in model._executable.source) == (kind == "loop")
    busiest = max(model._executable.profile_kernels(inputs, 1), key=lambda kernel: kernel.flops)
    batch, cells = inputs[0].shape
    assert busiest.kind == kind
    assert busiest.flops >= 3 * 2 * batch * cells * 4 * cells


@pytest.mark.parametrize(("precision", "dtype"), [("fp32", "float32"), ("fp16", "float32"), ("fp32", "int8")])
def test_an_unrolled_loop_keeps_one_copy_of_its_weights(m, device, precision, dtype):
    def step(g, _, x, growing):
        weights = g.random((96, 96), dtype, quant=(0.01, 0) if dtype == "int8" else None)
        x = g.op("TANH", g.op("FULLY_CONNECTED", x, weights, None))
        return x, g.op("CONCATENATION", growing, [1.0])

    content = m.build(repeat(m, 8, [m.input((1, 96)), m.constant([1.0], "float32")], step)[0])
    (graph,) = transform_wholly(content).graphs
    products = [node for node in graph.nodes if node.kind in ("matmul", "packedmatmul")]
    assert (len(products), len({node.inputs[1] for node in products})) == (8, 1)
    model = compile_model(content, device=device.index, precision=precision)
    assert model._executable.info.constant_bytes < 2 * 96 * 96 * 4


def test_a_long_run_is_prepared_piece_by_piece(m, device, rng, monkeypatch):
    monkeypatch.setattr("tflgpu_core.targets.opencl.runtime.executor._MAX_BATCH", 5)
    content = m.build(ON_DEVICE["counted in counted"](m))
    inputs = [rng.normal(size=shape).astype(np.float32) for shape in (3, (4, 3))]
    actual = compile_model(content, device=device.index).run(inputs)
    assert_close(np.stack(actual), CpuRunner(content, "builtin", 1).run(inputs))


def two_updates(m):
    x = m.input((4,))
    state = handle(m, *variables(m, x))
    between = m.op("COS", accumulate(m, state, x), shape=x.shape)
    assign(m, state, between)
    return m.build(m.op("NEG", read(m, state, x), shape=x.shape), accumulate(m, state, x))


@pytest.mark.parametrize(("kept", "partitions"), [("COS", 2), ("ASSIGN_VARIABLE", 0)])
def test_state_lasts_across_partitions_or_moves_to_the_cpu_as_a_whole(m, device, rng, kept, partitions):
    content = two_updates(m)
    model = compile_model(content, device=device.index, keep_on_cpu=[kept])
    assert model.coverage.partitions == partitions
    for _ in range(2):
        reference = CpuRunner(content, "builtin", 1)
        for x in rng.normal(size=(3, 4)).astype(np.float32):
            assert_close(np.stack(model.run([x])), reference.run([x]))
        model.reset()


def test_ops_follow_their_variable_to_the_cpu(m):
    plan = make_plan(read_model(two_updates(m)), PlanOptions(keep_on_cpu=["CALL_ONCE"]))
    assert {op.reasons for op in plan.ops if op.op.endswith("_VARIABLE")} == {(STATE_ON_CPU,)}


def test_a_variable_that_the_cpu_may_reshape_has_no_known_shape(m):
    x = m.input((4,))
    state = handle(m, *variables(m, x))
    old = m.op("READ_VARIABLE", state, outputs=[m.tensor((1,), shapeSignature=[-1])])[0]
    assign(m, state, m.op("CONCATENATION", old, x))
    plan = make_plan(read_model(m.build(m.op("NEG", old))))
    assert "known only at run time" in plan.ops[-1].reasons[0]


def test_a_variable_tensor_can_be_an_output(m, device, rng):
    state = m.variable((2, 3))
    weights = [m.random((3, 3)), m.random((3, 3)), m.random((3,))]
    content = m.build(m.op("RNN", m.input((2, 3)), *weights, state, fused_activation_function="TANH"), state)
    model, reference = compile_model(content, device=device.index), CpuRunner(content, "builtin", 1)
    for x in rng.normal(size=(2, 2, 3)).astype(np.float32):
        assert_close(np.stack(model.run([x])), reference.run([x]))
