"""Builds control flow and resource variables as converters write them."""


def subgraph(m, like, function):
    """A subgraph that takes tensors like these, and gives what `function(graph, *inputs)` returns."""
    g = m.subgraph()
    results = function(g, *(g.input(t.shape or (), t.dtype, quant=t.quant) for t in like))
    return g.finish(*(results if isinstance(results, list | tuple) else [results]))


def while_(m, initial, condition, body):
    outputs = [m.tensor(t.shape, t.dtype, quant=t.quant) for t in initial]
    indices = {"cond_subgraph_index": condition, "body_subgraph_index": body}
    return m.op(
        "WHILE", *initial, outputs=outputs, **{k: subgraph(m, initial, f) for k, f in indices.items()}
    )


def repeat(m, steps, initial, body):
    """`body(graph, counter, *values)` gives the next values."""
    return while_(
        m,
        [m.constant(0), *initial],
        lambda g, i, *_: g.op("LESS", i, steps, dtype="bool"),
        lambda g, i, *values: [g.op("ADD", i, 1), *body(g, i, *values)],
    )[1:]


def if_(m, condition, inputs, first, second, like):
    indices = {"then_subgraph_index": first, "else_subgraph_index": second}
    outputs = [m.tensor(t.shape, t.dtype) for t in like]
    return m.op(
        "IF", condition, *inputs, outputs=outputs, **{k: subgraph(m, inputs, f) for k, f in indices.items()}
    )


def is_positive(g, x):
    return g.op("GREATER", g.op("SUM", g.op("RESHAPE", x, [-1]), [0]), 0.0, dtype="bool", shape=())


def set_item(g, items, position, item, skip=1):
    """The concatenation of two slices and the item."""
    rest = len(items.shape) - 1
    count = g.op("RESHAPE", position, [1])
    head = g.op("SLICE", items, [0] * (rest + 1), g.op("CONCATENATION", count, [-1] * rest))
    resume = g.op("CONCATENATION", g.op("ADD", count, skip), [0] * rest)
    tail = g.op("SLICE", items, resume, [-1] * (rest + 1))
    return g.op("CAST", g.op("CONCATENATION", head, g.op("EXPAND_DIMS", item, 0), tail))


def update_item(g, items, position, item):
    start = g.op("CONCATENATION", g.op("RESHAPE", position, [1]), [0] * (len(items.shape) - 1))
    return g.op("DYNAMIC_UPDATE_SLICE", items, g.op("EXPAND_DIMS", item, 0), start)


def dense(g, x, inputs, units):
    return g.op("FULLY_CONNECTED", x, g.random((units, inputs), low=-(inputs**-0.5), high=inputs**-0.5), None)


def keras_lstm(m, steps=5, batch=2, features=3, cells=7, write=set_item):
    """Gives the sequence, and the last output and cell state."""

    def step(g, i, items, h, c, x):
        sums = g.op("ADD", dense(g, g.op("GATHER", x, i), features, 4 * cells), dense(g, h, cells, 4 * cells))
        gates = g.op(
            "SPLIT", 1, g.op("ADD", sums, g.random((4 * cells,))), dtype="float32", outputs=4, num_splits=4
        )
        keep, forget, output = (g.op("LOGISTIC", gates[k]) for k in (0, 1, 3))
        c = g.op("ADD", g.op("MUL", forget, c), g.op("MUL", keep, g.op("TANH", gates[2])))
        h = g.op("MUL", output, g.op("TANH", c))
        return write(g, items, i, h), h, c, x

    state = [m.input((batch, cells)), m.input((batch, cells))]
    zeros = m.op("FILL", [steps, batch, cells], 0.0, dtype="float32", shape=(steps, batch, cells))
    return repeat(m, steps, [zeros, *state, m.input((steps, batch, features))], step)[:3]


def handle(g, name):
    return g.op("VAR_HANDLE", dtype="resource", shape=(), shared_name=name)


def read(g, variable, like):
    return g.op("READ_VARIABLE", variable, dtype=like.dtype, shape=like.shape, quant=like.quant)


def assign(g, variable, value):
    g.op("ASSIGN_VARIABLE", variable, value, outputs=0)


def variables(m, *likes):
    """Gives a name for each of some new variables, which CALL_ONCE fills with seeded values."""
    g = m.subgraph()
    names = [f"state {g.index}.{number}" for number in range(len(likes))]
    for name, like in zip(names, likes, strict=True):
        assign(g, handle(g, name), g.random(like.shape, like.dtype, quant=like.quant))
    m.op("CALL_ONCE", outputs=0, init_subgraph_index=g.finish())
    return names
