"""Builds scatters, lookups and StableHLO ops. Each function gives the `build(m)` of a table's row."""

import numpy as np
from flatbuffers import flexbuffers

from loops import subgraph


def ids(m, values, fixed=False, dtype="int32"):
    """Unless they are `fixed`, they are hidden behind a run-time zero."""
    values = np.asarray(values, dtype)
    if fixed:
        return m.constant(values)
    noise = m.input((), dtype)
    return m.op("ADD", m.op("SUB", noise, noise, shape=()), m.constant(values), shape=values.shape)


def drawn(shape, high, low=0):
    return np.random.default_rng(1).integers(low, high, shape)


def scatter_nd(points, shape, of="float32", fixed=False, quant=None):
    def build(m):
        *outer, depth = np.shape(points)
        updates = m.input((*outer, *shape[depth:]), of, quant=quant)
        return m.op("SCATTER_ND", ids(m, points, fixed), updates, shape, shape=shape, dtype=of, quant=quant)

    return build


def segments(name, values, inner, count, of="float32", fixed=False):
    def build(m):
        x = m.input((*np.shape(values), *inner), of)
        return m.op(f"UNSORTED_SEGMENT_{name}", x, ids(m, values, fixed), count, shape=(count, *inner))

    return build


def segment_sum(values, inner, of="float32", fixed=True, declared=()):
    return lambda m: m.op(
        "SEGMENT_SUM", m.input((len(values), *inner), of), ids(m, values, fixed), shape=declared
    )


def to_dense(points, shape, values, of="float32", fixed=False, index="int32"):
    def build(m):
        operands = ids(m, points, fixed, index), shape, m.input(values, of), m.input((), of)
        return m.op("SPARSE_TO_DENSE", *operands, shape=shape, dtype=of)

    return build


def bucketize(shape, boundaries, of="float32"):
    return lambda m: m.op(
        "BUCKETIZE", m.input(shape, of), boundaries=np.float32(boundaries), shape=shape, dtype="int32"
    )


def hashtable_lookup(keys, inner, of="float32"):
    def build(m):
        outputs = [m.tensor((40, *inner), of), m.tensor((40,), "uint8")]
        table = m.input((len(keys), *inner), of)
        return m.op("HASHTABLE_LOOKUP", m.input((40,), "int32"), keys, table, outputs=outputs)

    return build


def bags(points, shape, inner, combiner):
    def build(m):
        picks, weights = ids(m, drawn(len(points), 7)), m.random((len(points),), low=0.5)
        operands = picks, ids(m, points), shape, weights, m.input((7, *inner))
        result = (*shape[:-1], *inner)
        return m.op("EMBEDDING_LOOKUP_SPARSE", *operands, combiner=combiner, shape=result, dtype="float32")

    return build


def rotation(shape, size):
    options = bytes(flexbuffers.Dumps({"hadamard_size": size, "random_binary_vector": [1, -1] * (size // 2)}))
    return lambda m: m.custom("aeq.hadamard_rotation", m.input(shape), options=options, shape=shape)


def body(m, name, of):
    """The subgraph that combines two scalars, or with no name gives the second."""
    graph = m.subgraph()
    old, new = graph.input((), of), graph.input((), of)
    return graph.finish(graph.op(name, old, new, shape=()) if name else new)


def hlo_gather(shape, points, result, sizes, offsets, collapsed, axes, vector=-1, of="float32", **kind):
    return lambda m: m.op(
        "STABLEHLO_GATHER",
        m.input(shape, of),
        ids(m, points, **kind),
        shape=result,
        slice_sizes=sizes,
        offset_dims=offsets,
        collapsed_slice_dims=collapsed,
        start_index_map=axes,
        index_vector_dim=np.ndim(points) - 1 if vector < 0 else vector,
    )


def hlo_scatter(name, shape, points, updates, windows, inserted, axes, vector=-1, of="float32", **kind):
    return lambda m: m.op(
        "STABLEHLO_SCATTER",
        m.input(shape, of),
        ids(m, points, **kind),
        m.input(updates, of),
        shape=shape,
        update_window_dims=windows,
        inserted_window_dims=inserted,
        scatter_dims_to_operand_dims=axes,
        index_vector_dim=np.ndim(points) - 1 if vector < 0 else vector,
        update_computation_subgraph_index=body(m, name and f"STABLEHLO_{name}", of),
    )


def _initial(m, value, of):
    return m.input((), of) if value is None else m.constant(value, of)


def window(function, shape, sizes, strides, dilations, initial=None, of="float32"):
    settings = np.int64([sizes, strides, dilations])
    return lambda m: m.op(
        "REDUCE_WINDOW", m.input(shape, of), _initial(m, initial, of), *settings, reduce_function=function
    )


def hlo_window(name, shape, sizes, initial=None, of="float32", **options):
    return lambda m: m.op(
        "STABLEHLO_REDUCE_WINDOW",
        m.input(shape, of),
        _initial(m, initial, of),
        window_dimensions=sizes,
        body_subgraph_index=body(m, name, of),
        **options,
    )


def hlo_pad(shape, lows, highs, gaps, of="float32"):
    widths = {"edge_padding_low": lows, "edge_padding_high": highs, "interior_padding": gaps}
    return lambda m: m.op("STABLEHLO_PAD", m.input(shape, of), m.input((), of), **widths)


def case(index, names=("NEG", "SIN", "ABS"), fixed=False):
    """With no index, that is an input."""

    def build(m):
        chosen, x = m.input((), "int32") if index is None else ids(m, index, fixed), m.input((2, 5))
        branches = [subgraph(m, [x], lambda g, x, name=name: g.op(name, x, shape=x.shape)) for name in names]
        return m.op(
            "STABLEHLO_CASE", chosen, x, branch_subgraph_indices=branches, shape=x.shape, dtype=x.dtype
        )

    return build


def random_bits(algorithm, shape, of="uint32", words=2, low=5):
    """The state comes from pairs of words, as JAX's does. `low` is the counter's lower one."""

    def build(m):
        halves = ids(m, [[-7, 123456789], [low, 9], [3, -4]][:words])
        state = m.op("BITCAST", halves, shape=(words,), dtype="uint64")
        outputs = [m.tensor((words,), "uint64"), m.tensor(shape, of)]
        return m.op("STABLEHLO_RNG_BIT_GENERATOR", state, outputs=outputs, algorithm=algorithm)

    return build


def beside_a_kernel(build):
    """For a row whose result is a constant, since a table needs something to run."""
    return lambda m: [build(m), m.op("NEG", m.input((2,)))]
