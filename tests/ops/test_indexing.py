"""Ops that pick by indices, describe shapes or make patterns."""

import numpy as np

from host_tester import error_test, host_test, refusal_test
from tester import Case, table_test

INT8 = {"dtype": "int8", "quant": (0.037, -5)}


def picking(name, table, picks, expected=None, kind=None, **options):
    """Indices arrive at run time, and the table is a constant."""
    picks = picks if isinstance(picks, np.ndarray) else np.int32(picks)

    def build(m):
        values = m.constant(table, **kind or {})
        operands = values, m.input(picks.shape, picks.dtype)
        like = {"dtype": values.dtype, "quant": values.quant}
        return m.op(name, *operands[:: -1 if name == "EMBEDDING_LOOKUP" else 1], **like | options)

    return Case(build, lambda rng: [picks], expected, "builtin")


def counting(*shape, dtype="float32"):
    return (np.arange(np.prod(shape)) % 101 + 1).reshape(shape).astype(dtype)


def one_hot(dtype, axis, index_type="int32"):
    return lambda m: m.op(
        "ONE_HOT",
        m.input((2, 7), index_type),
        5,
        m.input((), dtype),
        m.input((), dtype),
        axis=axis,
        dtype=dtype,
    )


def set_diagonal(*shape, **kind):
    return lambda m: m.op(
        "MATRIX_SET_DIAG", m.input(shape, **kind), m.input((*shape[:-2], min(shape[-2:])), **kind)
    )


def divided_index(m):
    """Where the join takes the zeros, the fused division reads a masked operand and divides 0 by 0."""
    quotients = m.op("CAST", m.op("DIV", m.input((9, 1)), m.input((9, 1))), dtype="int32")
    return m.op(
        "GATHER_ND", counting(1, 5, 3), m.op("CONCATENATION", np.zeros((9, 1), np.int32), quotients, axis=1)
    )


TABLE, BYTES = counting(3, 19), counting(3, 6, dtype="int8") - 9
ON_DEVICE = {
    "gather rows": picking("GATHER", TABLE, [[2, 0], [1, 2]]),
    "gather with batch axes": picking(
        "GATHER", counting(2, 3, 4, 5), np.int64([[3, 0], [1, 1]]), axis=2, batch_dims=1
    ),
    "gather booleans": picking("GATHER", TABLE % 3 == 0, np.int16([18, 0, 7]), axis=-1),
    "gather slices by points": picking("GATHER_ND", counting(3, 4, 5), [[[2, 3], [0, 1]], [[1, 0], [2, 2]]]),
    "gather by divided indices": Case(
        divided_index, lambda rng: [np.float32(np.arange(9)[:, None]), np.full((9, 1), 2, np.float32)]
    ),
    "embed by quantised rows": picking(
        "EMBEDDING_LOOKUP",
        BYTES,
        [2, 0, 2, 1],
        kind={"quant": ([0.5, 0.02, 3], 0, 0)},
        dtype="float32",
        quant=None,
    ),
    "embed signed bytes called uint8": picking(
        "EMBEDDING_LOOKUP",
        BYTES.view(np.uint8),
        [1, 0],
        kind={"quant": (0.5, 0)},
        dtype="float32",
        quant=None,
    ),
    "reverse sequences": picking("REVERSE_SEQUENCE", counting(5, 2, 3, 3), [5, 0, 3], seq_dim=0, batch_dim=2),
    "one hot": one_hot("float32", -1),
    "fill": lambda m: m.op("FILL", [2, 3, 5], m.input(()), dtype="float32"),
    "broadcast run-time shapes": Case(
        lambda m: m.op("BROADCAST_ARGS", m.input((2,), "int32"), m.input((4,), "int32")),
        inputs=lambda rng: [np.int32([1, 5]), np.int32([2, 1, 0, 1])],
    ),
    "diagonal": lambda m: m.op("MATRIX_DIAG", m.input((2, 5))),
    "set a wide diagonal": set_diagonal(2, 3, 5),
}
# These leave nothing for a kernel to do.
FOLDED = {
    "shape": lambda m: m.op("SHAPE", m.input((2, 3, 5)), dtype="int64", out_type="INT64"),
    "zeros": lambda m: m.op("ZEROS_LIKE", m.input((2, 3))),
    "gather nothing": picking("GATHER", TABLE, [], lambda _: [TABLE[:0]]),
    "count up": lambda m: m.op("RANGE", 2, 11, 4),
    "count down": lambda m: m.op("RANGE", *np.int64([2**40, -(2**40), -(2**38)])),
    "count nothing": Case(lambda m: m.op("RANGE", 2, 2, 1), expected=lambda: [np.int32([])]),
    "count in floats": lambda m: m.op("RANGE", 0.3, 900.0, 0.1),
    "rank": lambda m: m.op("RANK", m.input((2, 1, 3), **INT8), dtype="int32"),
    "shape of a scalar": Case(
        lambda m: m.op("SHAPE", m.input(()), dtype="int32"), expected=lambda _: [np.int32([])]
    ),
    "broadcast shapes": lambda m: m.op("BROADCAST_ARGS", np.int64([3, 1, 5]), np.int64([4, 1])),
    "broadcast an empty shape": lambda m: m.op("BROADCAST_ARGS", np.zeros(0, np.int32), [4, 1]),
    "integer zeros": lambda m: m.op("ZEROS_LIKE", m.input((2, 3), "int64")),
}
test_on_device = table_test(ON_DEVICE | FOLDED)

ON_HOST = {
    "gather by a scalar": picking("GATHER", counting(2, 3, 5), 1, axis=1),
    "gather quantised": picking("GATHER", BYTES, [5, 1], kind=INT8, axis=1),
    "gather rank 6": picking("GATHER", counting(2, 1, 2, 3, 4, 3, dtype="int64"), [3, 0], axis=4),
    "gather with negative batch axes": picking(
        "GATHER", counting(2, 4, 3), [[3, 0], [1, 1]], axis=1, batch_dims=-1
    ),
    "gather one per batch": picking("GATHER", counting(2, 4, 3), [3, 1], axis=1, batch_dims=1),
    "gather elements": picking("GATHER_ND", counting(3, 4, dtype="int32"), np.int16([[2, 3], [0, 1]])),
    "gather one quantised point": picking("GATHER_ND", BYTES, np.int64([2]), kind=INT8),
    "embed": picking("EMBEDDING_LOOKUP", counting(4, 3, 5), [3, 0]),
    "embed to int8": picking("EMBEDDING_LOOKUP", BYTES, [2, 0], kind=INT8),
    "embed int4": picking(
        "EMBEDDING_LOOKUP",
        BYTES % 15 - 7,
        [2, 0],
        kind={"dtype": "int4", "quant": (0.5, 0)},
        dtype="float32",
        quant=None,
    ),
    "reverse sequences, batch first": picking(
        "REVERSE_SEQUENCE", counting(2, 3, 5, dtype="int32"), np.int64([4, 1]), seq_dim=2
    ),
    "reverse by a negative length": picking("REVERSE_SEQUENCE", TABLE[:2], [-4, 19], seq_dim=1),
    "one hot first": one_hot("int32", 0, "int64"),
    "one hot inside": one_hot("bool", 1),
    "fill with a boolean": lambda m: m.op("FILL", np.int64([2, 3]), m.input((), "bool"), dtype="bool"),
    "fill quantised": lambda m: m.op("FILL", [2, 3], m.input((), **INT8), **INT8),
    "fill a scalar": lambda m: m.op("FILL", np.zeros(0, np.int32), m.input(()), dtype="float32"),
    "quantised diagonal": lambda m: m.op("MATRIX_DIAG", m.input((2, 2, 3), **INT8)),
    "set a tall diagonal": set_diagonal(2, 5, 3, dtype="int32"),
}
test_on_host = host_test(ON_HOST)


def on(name, extents, *constants, **options):
    return lambda m: m.op(name, m.input(extents), *constants, **options)


test_inconsistent_ops = error_test(
    {
        "must be integers, not float32[1]": on("GATHER", (3,), [1.0]),
        "axis 2 does not exist": on("GATHER", (3, 3), [1], axis=2),
        "lack 2 batch axes": on("GATHER", (3, 3, 3), [1], axis=2, batch_dims=2),
        "cannot index [3, 3] by int32[2, 1]": on("GATHER", (3, 3), [[1], [1]], axis=1, batch_dims=1),
        "do not address [3]": on("GATHER_ND", (3,), [[1, 1]]),
        "a vector of indices and a table": picking("EMBEDDING_LOOKUP", TABLE[0], [0]).build,
        "both the batch and the sequence": on("REVERSE_SEQUENCE", (2, 3), [1, 1]),
        "integers of shape [2]": on("REVERSE_SEQUENCE", (2, 3), [1], seq_dim=1),
        "its depth must be at least 0": lambda m: m.op("ONE_HOT", [0], -1, 1, 0),
        "operands have different types": lambda m: m.op("ONE_HOT", [0], 2, 1, 0.0),
        "its sizes must be at least 0": lambda m: m.op("FILL", [-2, -3], 1),
        "must be one value": lambda m: m.op("FILL", [2], [1, 2]),
        "steps of 0 do not lead": lambda m: m.op("RANGE", 0, 5, 0),
        "steps of -1 do not lead from 0 to 5": lambda m: m.op("RANGE", 0, 5, -1),
        "must be one int32 value": lambda m: m.op("RANGE", 0, 5.0, 1),
        "it cannot count in bool": lambda m: m.op("RANGE", False, True, True),
        "shapes [2] and [3] do not broadcast": lambda m: m.op("BROADCAST_ARGS", [2], [3]),
        "a scalar is not a diagonal": on("MATRIX_DIAG", ()),
        "not the shape of the diagonals": on("MATRIX_SET_DIAG", (2, 3), [1.0, 2.0, 3.0]),
    }
)
test_refusals = refusal_test(
    {
        "symmetrically, whole or by rows": picking(
            "EMBEDDING_LOOKUP", BYTES, [0], kind=INT8, dtype="float32", quant=None
        ).build,
        "the table must have the result's type": picking(
            "EMBEDDING_LOOKUP", counting(3, 4, dtype="float16"), [0], dtype="float32"
        ).build,
        "it fails on every input: an index is out of range": on("GATHER", (3,), [3]),
        "the limit must be known": lambda m: m.op("RANGE", 0, m.input((), "int32"), 1),
        "the shape must be known": lambda m: m.op("FILL", m.input((2,), "int32"), 1),
        "the depth must be known": lambda m: m.op("ONE_HOT", [0], m.input((), "int32"), 1, 0),
        "a range of floats must have at most": lambda m: m.op("RANGE", 0.0, np.inf, 1.0),
    }
)
