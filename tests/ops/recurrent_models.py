"""Float and hybrid recurrent ops as models. A cell is called with a model builder, and gives its outputs.

`reference()` gives a fresh NumPy function from one run's inputs to its outputs, for where LiteRT is no guide.
"""

import itertools
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
from ai_edge_litert import schema_py_generated as schema

from stateful import STEPS, SteppingCase

TIE_MARGIN = 3e-4  # In steps; about ten times the rounding error of float32.
BLOCK = 16  # LiteRT's sparse kernel takes blocks of 1 × 16.
_PREFIXES = {"step": "", "sequence": "UNIDIRECTIONAL_SEQUENCE_", "bidirectional": "BIDIRECTIONAL_SEQUENCE_"}
ACTIVATIONS = {
    "NONE": lambda x: x,
    "TANH": np.tanh,
    "RELU": lambda x: np.maximum(x, 0),
    "RELU6": lambda x: np.clip(x, 0, 6),
    "RELU_N1_TO_1": lambda x: np.clip(x, -1, 1),
    "SIGN_BIT": lambda x: np.signbit(x).astype(x.dtype),
}


def sigmoid(x):
    return 1 / (1 + np.exp(-x))


def _on_grid(row, asymmetric, margins):
    """Rounds a hybrid product's operand, and notes how near each rounding came to a tie."""

    def nearest(x):
        margins.append(np.abs(x % 1 - 0.5).min())
        return np.round(x)

    if not row.any():
        return row
    if not asymmetric:
        step = np.abs(row).max() / 127
        return nearest(row / step) * step
    low, high = min(row.min(), 0), max(row.max(), 0)
    step = (high - low) / 255
    zero = nearest(127 - high / step)
    return (np.clip(zero + nearest(row / step), -128, 127) - zero) * step


@dataclass
class Weights:
    values: np.ndarray
    scale: np.ndarray | None = None
    dtype: str = "float32"
    sparse: bool = False

    @property
    def real(self):
        return self.values if self.scale is None else (self.values.T * self.scale).T

    def add_to(self, m):
        if self.scale is None:
            return m.constant(self.values)
        stored, fields = self.values.astype(np.int8), {}
        if self.sparse:
            blocks = stored.reshape(len(stored), -1, BLOCK)
            stored, fields = blocks[blocks.any(axis=2)], {"sparsity": _sparsity(blocks.any(axis=2))}
        return m.tensor(self.values.shape, self.dtype, data=stored.tobytes(), quant=(self.scale, 0), **fields)


def _sparsity(kept):
    vector = schema.SparseIndexVector.Int32Vector
    columns = schema.DimensionMetadataT(
        format=schema.DimensionType.SPARSE_CSR,
        arraySegmentsType=vector,
        arraySegments=schema.Int32VectorT([0, *kept.sum(axis=1).cumsum().tolist()]),
        arrayIndicesType=vector,
        arrayIndices=schema.Int32VectorT(kept.nonzero()[1].tolist()),
    )
    rows, block = (schema.DimensionMetadataT(denseSize=size) for size in (len(kept), BLOCK))
    return schema.SparsityParametersT([0, 1, 2], [1], [rows, columns, block])


@dataclass
class Cell:
    """`form` is step, sequence or bidirectional. `aux` is None, "weighted" or "backward input"."""

    form: str = "step"
    time: int = 3
    batch: int = 2
    inputs: int = 6
    units: int = 5
    activation: str = "TANH"
    time_major: bool = True
    merge: bool = False
    aux: str | None = None
    aux_inputs: int | None = None
    weights: str = "float32"
    asymmetric: bool = False
    sparse: bool = False
    per_row: bool = False
    extra_backward_units: int = 0
    margins: list = field(default_factory=list, init=False)
    replace: dict = field(default_factory=dict)  # By input position: None, or a function of the builder.

    def floats(self, rng, *shape, low=-0.5, high=0.5):
        return Weights(rng.uniform(low, high, shape))

    def matrix(self, rng, *shape):
        """Small enough that the state neither explodes nor saturates, and with a scale of its own."""
        limit = rng.uniform(0.5, 1) / np.sqrt(shape[-1])
        if self.weights == "float32":
            return self.floats(rng, *shape, low=-limit, high=limit)
        values, sparse = rng.integers(-127, 128, shape), self.sparse and len(shape) == 2
        if sparse:
            values *= (rng.random((shape[0], shape[1] // BLOCK)) < 0.6).repeat(BLOCK, axis=1)
        scale = limit / 127 * rng.uniform(0.5, 1, shape[0] if self.per_row else 1)
        return Weights(values, scale.astype(np.float32), self.weights, sparse)

    def product(self, weights, x):
        if weights.scale is not None:
            x = np.stack([_on_grid(row, self.asymmetric, self.margins) for row in x])
        return x @ weights.real.T

    @property
    def depths(self):
        return [self.inputs, *([self.aux_inputs or self.inputs] if self.aux else [])]

    @cached_property
    def directions(self):
        """The parameters of each."""
        rng, aux = np.random.default_rng(0), self.depths[-1] if self.aux == "weighted" else 0
        forward = self.parameters(rng, self.inputs, aux, self.units)
        if self.form != "bidirectional":
            return [forward]
        inputs, units = self.inputs if aux else self.depths[-1], self.units + self.extra_backward_units
        return [forward, self.parameters(rng, inputs, aux, units)]

    @property
    def input_shapes(self):
        sequence = (self.time, self.batch) if self.time_major else (self.batch, self.time)
        return [(*((self.batch,) if self.form == "step" else sequence), depth) for depth in self.depths]

    def case(self, use_reference=False):
        runs = self._clear_of_ties()
        inputs = None if self.weights == "float32" else lambda rng: next(runs)
        return SteppingCase(self, inputs, self.reference if use_reference else None)

    def _clear_of_ties(self):
        """Inputs at which no rounding of a hybrid op hangs on the last bit of a tanh."""
        rng = np.random.default_rng(1)
        for _ in range(100):
            runs = [
                [np.float32(rng.uniform(-4, 4, shape)) for shape in self.input_shapes] for _ in range(STEPS)
            ]
            self.margins.clear()
            list(itertools.starmap(self.reference(), runs))
            if min(self.margins) > TIE_MARGIN:
                yield from itertools.cycle(runs)

    def __call__(self, m):
        x, aux = [*map(m.input, self.input_shapes), None][:2]
        name, operands, options = self.describe(m, x, aux)
        operands = [item.add_to(m) if isinstance(item, Weights) else item for item in operands]
        for position, build in self.replace.items():
            operands[position] = build and build(m)
        options |= {
            "fused_activation_function": self.activation,
            "asymmetric_quantize_inputs": self.asymmetric,
        }
        if self.form != "step" and name.endswith(("_LSTM", "_RNN")):
            options["time_major"] = self.time_major
        if self.form == "bidirectional":
            options["merge_outputs"] = self.merge
        return m.op(name, *operands, outputs=1 if self.merge else len(self.directions), **options)

    def op_name(self, cell):
        return _PREFIXES[self.form] + cell

    def reference(self):
        states = [[np.zeros((self.batch, width)) for width in self.widths(p)] for p in self.directions]

        def to_time_major(x):
            return x[None] if self.form == "step" else x if self.time_major else x.swapaxes(0, 1)

        def run(*arrays):
            x, aux = [*(to_time_major(array.astype(np.float64)) for array in arrays), None][:2]
            outputs = []
            for backward, parameters in enumerate(self.directions):
                source, steps = aux if backward and self.aux == "backward input" else x, {}
                for t in range(len(x))[:: -1 if backward else 1]:
                    extra = aux[t] if self.aux == "weighted" else None
                    states[backward] = self.step(parameters, source[t], extra, *states[backward])
                    steps[t] = states[backward][0]
                stack = np.stack([steps[t] for t in range(len(x))]).astype(np.float32)
                outputs.append(stack[0] if self.form == "step" else to_time_major(stack))
            return [np.concatenate(outputs, axis=2)] if self.merge else outputs

        return run


@dataclass
class Rnn(Cell):
    def parameters(self, rng, inputs, aux, units):
        return {
            "input": self.matrix(rng, units, inputs),
            "recurrent": self.matrix(rng, units, units),
            "bias": self.floats(rng, units),
            "aux": self.matrix(rng, units, aux) if aux else None,
        }

    def widths(self, p):
        return [p["bias"].values.size]

    def describe(self, m, x, aux):
        operands = [x]
        for p in self.directions:
            operands += [p["input"], p["recurrent"], p["bias"], m.variable((self.batch, *self.widths(p)))]
        if self.form == "bidirectional":
            operands += [aux, *(p["aux"] for p in self.directions)]
        return self.op_name("RNN"), operands, {}

    def step(self, p, x, aux, hidden):
        total = self.product(p["input"], x) + self.product(p["recurrent"], hidden) + p["bias"].real
        return [ACTIVATIONS[self.activation](total + (0 if aux is None else self.product(p["aux"], aux)))]


@dataclass
class Lstm(Cell):
    """Gates go by their initials: i, f, c, o."""

    cifg: bool = False
    peephole: bool = False
    layer_norm: bool = False
    projection: int | None = None  # The number of outputs.
    projection_bias: bool = False
    cell_clip: float = 0
    projection_clip: float = 0
    diagonal: str = ""
    input_count: int = 24
    name: str | None = None

    def parameters(self, rng, inputs, aux, cells):
        outputs, p = self.projection or cells, {}
        for gate in "fco" if self.cifg else "ifco":
            p["input", gate] = self.matrix(rng, cells, inputs)
            diagonal = gate in self.diagonal
            p["recurrent", gate] = self.floats(rng, cells) if diagonal else self.matrix(rng, cells, outputs)
            p["bias", gate] = self.floats(rng, cells)
            if self.peephole and gate != "c":
                p["peephole", gate] = self.matrix(rng, cells)
            if self.layer_norm:
                p["norm", gate] = self.floats(rng, cells, low=0.3, high=1)
            if aux:
                p["aux", gate] = self.matrix(rng, cells, aux)
        if self.projection:
            p["projection"] = self.matrix(rng, outputs, cells)
        if self.projection_bias:
            p["projection bias"] = self.floats(rng, outputs, low=-0.05, high=0.05)
        return p

    def widths(self, p):
        cells = p["bias", "o"].values.size
        return [self.projection or cells, cells]

    def describe(self, m, x, aux):
        def each(part, gates="ifco", directions=self.directions):
            return [p.get((part, gate)) for p in directions for gate in gates]

        operands = [x]
        for p in self.directions:
            for part, gates in (
                ("input", "ifco"),
                ("recurrent", "ifco"),
                ("peephole", "ifo"),
                ("bias", "ifco"),
            ):
                operands += each(part, gates, [p])
            operands += [p.get("projection"), p.get("projection bias")]
        operands += [m.variable((self.batch, width)) for p in self.directions for width in self.widths(p)]
        if self.form == "bidirectional":
            operands += [aux, *each("aux")]
        else:
            operands = [*operands, *each("norm")][: self.input_count]
        options = {"cell_clip": self.cell_clip, "proj_clip": self.projection_clip}
        if self.diagonal:
            options["diagonal_recurrent_tensors"] = True
        return self.name or self.op_name("LSTM"), operands, options

    def step(self, p, x, aux, output, cell):
        def gate(name, cell):
            recurrent = p["recurrent", name]
            total = self.product(p["input", name], x)
            total += recurrent.real * output if name in self.diagonal else self.product(recurrent, output)
            if aux is not None:
                total += self.product(p["aux", name], aux)
            if ("peephole", name) in p:
                total += p["peephole", name].real * cell
            if self.layer_norm:
                deviation = np.sqrt(total.var(axis=1, keepdims=True) + 1e-8)
                total = (total - total.mean(axis=1, keepdims=True)) / deviation * p["norm", name].real
            return total + p["bias", name].real

        def clip(values, limit):
            return np.clip(values, -limit, limit) if limit else values

        activate, forget = ACTIVATIONS[self.activation], sigmoid(gate("f", cell))
        admit = 1 - forget if self.cifg else sigmoid(gate("i", cell))
        cell = clip(forget * cell + admit * activate(gate("c", cell)), self.cell_clip)
        result = sigmoid(gate("o", cell)) * activate(cell)
        if self.projection:
            bias = p["projection bias"].real if self.projection_bias else 0
            result = clip(self.product(p["projection"], result) + bias, self.projection_clip)
        return [result, cell]


@dataclass
class Svdf(Cell):
    rank: int = 2
    memory: int = 4
    bias: bool = True

    def parameters(self, rng, inputs, aux, units):
        filters = units * self.rank
        bias = self.floats(rng, units) if self.bias else None
        return [self.matrix(rng, filters, inputs), self.matrix(rng, filters, self.memory), bias]

    def describe(self, m, x, aux):
        state = m.variable((self.batch, self.units * self.rank * self.memory))
        return "SVDF", [x, *self.directions[0], state], {"rank": self.rank}


HYBRID = {
    "symmetric": {"weights": "int8"},
    "asymmetric": {"weights": "int8", "asymmetric": True},
    "declared uint8": {"weights": "uint8"},
}
MODES = {"float": {}, **HYBRID}
FORMS = {
    "step": {},
    "time-major": {"form": "sequence"},
    "batch-major": {"form": "sequence", "time_major": False},
}
LAYOUTS = {"time-major": {}, "batch-major": {"time_major": False}}
LINKS = {"": {}, "weighted aux": {"aux": "weighted"}, "aux as backward input": {"aux": "backward input"}}
BY_ACTIVATION = {name: {"activation": name} for name in ACTIVATIONS}


def combinations(make, *axes, **common):
    """A table of `make(**options)` for every way to pick one named set of options from each axis."""
    table = {}
    for choice in itertools.product(*(axis.items() for axis in axes)):
        options = {key: value for _, part in choice for key, value in part.items()}
        table[", ".join(name for name, _ in choice if name) or "plain"] = make(**common | options)
    return table


def ones(*shape, dtype="float32", **keywords):
    """For `replace`."""
    return lambda m: m.constant(np.ones(shape), dtype, **keywords)
