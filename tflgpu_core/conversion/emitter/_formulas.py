"""Writes the formula of a `Map`, step by step."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence

import numpy as np

from tflgpu_core.conversion.emitter import integers
from tflgpu_core.conversion.emitter._views import addresses, load
from tflgpu_core.conversion.emitter.elementwise import add, at_run_time, binary, cast, mul, select, sub, unary
from tflgpu_core.conversion.emitter.integers import Number, number
from tflgpu_core.conversion.emitter.movement import expand, pad
from tflgpu_core.conversion.emitter.terms import Term, constant, plain, rank_4
from tflgpu_core.graph.builder import Unsupported
from tflgpu_core.ops.complex_numbers import is_join, part_taken
from tflgpu_kernels.primitives.formula import INT32, DType, Map, Shape, Step, whole_box

_SAME_NAMES = "add sub mul neg abs floor ceil sqrt exp log sin cos tanh atan2"
_OPS = {name: name.upper() for name in _SAME_NAMES.split()}
_OPS |= {"max": "MAXIMUM", "min": "MINIMUM", "round_half_even": "ROUND"}
_OPS |= {"eq": "EQUAL", "ne": "NOT_EQUAL", "lt": "LESS", "le": "LESS_EQUAL"}
_MOST_FACTORS = 64  # Up to here a whole power is multiplied out.


def emit_map(formula: Map, operands: Sequence[Number]) -> Number:
    """The parts of a complex number are separate terms, so joining and splitting them takes no op."""
    loads = (_leaf(step, formula.shape, operands) for step in formula.steps if step.op == "load")
    if is_join(formula):
        parts = [part for (part,) in loads]
        result: Number = parts[0], parts[-1]
    elif (part := part_taken(formula)) is not None:
        result = (next(loads)[part],)
    else:
        result = _evaluate(formula, operands)
    return tuple(expand(limb, formula.shape) for limb in result)


def _evaluate(formula: Map, operands: Sequence[Number]) -> Number:
    values: list[Number] = []
    for step in formula.steps:
        if step.view is not None:
            values.append(_leaf(step, formula.shape, operands))
        elif step.op == "literal":
            values.append(number(np.asarray(step.value).astype(step.dtype)))
        else:
            source = formula.steps[step.args[-1 if step.op == "select" else 0]].dtype
            values.append(_apply(step, source, [values[arg] for arg in step.args]))
    return values[-1]


def apply_function(name: str, dtype: DType, *args: Number) -> Number:
    """One of the IR's functions whose result has the type of its arguments."""
    return _apply(Step(name, dtype), dtype, list(args))


def _leaf(step: Step, shape: Shape, operands: Sequence[Number]) -> Number:
    view = step.view
    assert view is not None
    if step.op == "load":
        return tuple(load(limb, shape, view) for limb in operands[step.slot])
    box = view.box or whole_box(shape)
    widths = [(start, extent - stop) for (start, stop), extent in zip(box, shape, strict=True)]
    if view.span(shape) is None:
        return number(np.zeros((), step.dtype))
    varies = [
        any(pair) or (stride and step.op == "index")
        for pair, stride in zip(widths, view.strides, strict=True)
    ]
    extents = tuple(stop - start if each else 1 for (start, stop), each in zip(box, varies, strict=True))
    first = view.offset + sum(start * stride for (start, _), stride in zip(box, view.strides, strict=True))
    inside = addresses(extents, first, view.strides) if step.op == "index" else np.ones(extents)
    return (
        pad(constant(inside.astype(step.dtype)), widths) if shape else constant(inside.astype(step.dtype)),
    )


def _apply(step: Step, source: DType, args: list[Number]) -> Number:
    """`source` is the type of the arguments."""
    if step.op == "cast":
        return convert(args[0], source, step.dtype)
    if step.op == "select":
        return integers.select(cast(args[0][0], "bool"), args[1], args[2])
    if step.op == "reinterpret":
        return _reinterpret(args[0], source, step.dtype)
    if source.kind == "f":
        return (_on_floats(step.op, *(x for (x,) in args)),)
    if source.kind == "b" and step.op in _LOGIC:
        return (_LOGIC[step.op](*(x for (x,) in args)),)
    if source.kind == "b":
        args = [(cast(x, "int32"),) for (x,) in args]
    if step.op in _TESTS:
        return (_TESTS[step.op](*args),)
    if step.op not in _INTEGERS:
        raise Unsupported("the accelerator has no bitwise operations")
    if step.op.startswith("shift"):
        args[1] = (integers.clamped(args[1], 0, 8 * source.itemsize - 1),)
    if step.op in ("add", "sub", "mul") and source == INT32:  # Both the CPU and the accelerator wrap.
        return (binary(_OPS[step.op], *args[0], *args[1]),)
    return convert(_INTEGERS[step.op](*args), INT32, step.dtype)


def convert(x: Number, source: DType, dtype: DType) -> Number:
    if dtype.kind == "b":
        return (cast(x[0], "bool") if len(x) == 1 else _not(integers.equal(x, number(0))),)
    if dtype.kind == "f":
        return (integers.to_float(x),)
    return integers.wrap(integers.from_float(x[0], dtype) if source.kind in "fb" else x, dtype)


def _reinterpret(x: Number, source: DType, dtype: DType) -> Number:
    if "f" not in (source.kind, dtype.kind) or source == dtype:
        return convert(x, source, dtype)
    (bits,) = x if source.kind == "f" else integers.wrap(x, INT32)
    if bits.data is not None:
        return number(np.asarray(bits.data, order="C").view(dtype))
    bits, writer, shape = plain(bits), bits.writer, rank_4([bits.size])
    if writer.options.precision == "fp16":
        raise Unsupported("it reads the bits of a float32, which fp16 does not keep")
    if dtype.kind == "f":
        ref = writer.op("BITCAST", writer.tensor(bits, shape), shape=shape, dtype="float32")
        return (writer.term(ref, bits.shape, "float32"),)
    ref = writer.op("BITCAST", writer.tensor(bits, shape), shape=shape, dtype="int32")
    return integers.wrap((writer.term(ref, bits.shape, "int32"),), dtype)


def _not(x: Term) -> Term:
    return unary("LOGICAL_NOT", x)


def _xor(a: Term, b: Term) -> Term:
    return select(b, _not(a), a)


_AND, _OR = (functools.partial(binary, name) for name in ("LOGICAL_AND", "LOGICAL_OR"))
_LOGIC: dict[str, Callable[[Term, Term], Term]] = {
    **{"and": _AND, "min": _AND, "mul": _AND, "or": _OR, "max": _OR, "xor": _xor, "ne": _xor},
    "eq": lambda a, b: _not(_xor(a, b)),
}
_TESTS: dict[str, Callable[[Number, Number], Term]] = {
    **{"eq": integers.equal, "lt": integers.less},
    "ne": lambda a, b: _not(integers.equal(a, b)),
    "le": lambda a, b: _not(integers.less(b, a)),
}
_INTEGERS: dict[str, Callable[..., Number]] = {
    **{"add": integers.add, "sub": integers.sub, "mul": integers.mul, "and": integers.masked},
    **{"div": integers.divide, "rem": integers.remainder, "shift_right": integers.shift_right},
    "shift_right_rounding": integers.shift_right_rounding,
    "shift_left": lambda x, count: integers.mul(x, integers.power_of_two(count)),
    "neg": lambda x: integers.sub(number(0), x),
    "abs": lambda x: integers.negated_where(integers.less(x, number(0)), x),
    "max": functools.partial(integers.extreme, "MAXIMUM"),
    "min": functools.partial(integers.extreme, "MINIMUM"),
}


def _on_floats(name: str, x: Term, y: Term | None = None) -> Term:
    if y is None:
        if name == "round_half_away":
            return mul(unary("FLOOR", add(unary("ABS", x), 0.5)), unary("SIGN", x)).within(
                x.range[0] - 1, x.range[1] + 1
            )
        return sub(unary("EXP", x), 1) if name == "expm1" else unary(_OPS[name], x)
    if name == "div":
        return (x.equals(1) and _reciprocal(y)) or binary("DIV", x, y)
    if name in ("max", "min"):  # A NaN comes through from the IR's first operand, and from TFLite's second.
        x, y = y, x
    if name == "rem":
        return mul(binary("FLOOR_MOD", unary("ABS", x), unary("ABS", y)), unary("SIGN", x))
    if name == "atan2":  # The CPU's kernel does not broadcast.
        shape = np.broadcast_shapes(x.shape, y.shape)
        return binary("ATAN2", *(_in_full(each, other, shape) for each, other in ((x, y), (y, x))))
    return _power(x, y) if name == "pow" else binary(_OPS[name], x, y)


def _in_full(x: Term, other: Term, shape: Shape) -> Term:
    return expand(at_run_time(x, other) if other.held and not x.held else x, shape)


def _reciprocal(x: Term) -> Term | None:
    """LOGISTIC and RSQRT, which the IR spells out."""
    if not x.held or x.writer.elementary:
        return None
    match x.formula:
        case "SQRT", (inner,):
            return unary("RSQRT", inner)
        case "ADD", (Term(formula=("EXP", (Term(formula=("NEG", (inner,))),))), one) if one.equals(1):
            return unary("LOGISTIC", inner)
    return None


def _power(base: Term, exponent: Term) -> Term:
    """The accelerator's POW goes through a logarithm, so it needs a base that is not negative."""
    times = exponent.range[0]
    if exponent.equals(times) and abs(times) <= _MOST_FACTORS and times == int(times):
        result = constant(1, "float32")
        for bit in f"{abs(int(times)):b}":
            result = mul(mul(result, result), base if bit == "1" else 1)
        return binary("DIV", 1, result) if times < 0 else result
    parity = binary("FLOOR_MOD", unary("ABS", exponent), 2)
    sign = select(binary("EQUAL", parity, unary("FLOOR", parity)), sub(1, mul(parity, 2)), math.nan)
    size = binary("POW", unary("ABS", base), exponent)
    signed = select(binary("LESS", base, 0), mul(size, sign), size)
    return select(binary("EQUAL", exponent, 0), 1, signed)
