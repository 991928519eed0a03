"""Random forms of the 8-bit ops that have exact lowerings: scales, zero points, shapes and options."""

import numpy as np

ACTIVATIONS = ["NONE", "NONE", "RELU", "RELU6", "RELU_N1_TO_1"]
AN_IMAGE = (1, 1, 1, 1)  # XNNPACK takes some ops only if the file gives their result four axes.


def stored(grid):
    """The builder's keywords for a tensor on that grid."""
    quant = (grid["scale"], grid["zero_point"], grid.get("axis", 0)) if "scale" in grid else None
    return {"dtype": grid["dtype"], "quant": quant}


class Draw:
    """Adds tensors of one 8-bit type to a model."""

    def __init__(self, m, seed):
        self.m, self.rng = m, np.random.default_rng(seed)
        self.dtype = ("int8", "uint8")[seed % 2]
        self.narrow = seed % 4 == 2  # Whether weights have 4 bits.

    def pick(self, *choices):
        return choices[self.rng.integers(len(choices))]

    def size(self, most):
        return int(self.rng.integers(1, most + 1))

    def grid(self, scale=0.05, spread=1.5, dtype=None):
        """Round scales make ties, which the kernels break in different ways."""
        dtype, scale = dtype or self.dtype, scale * np.exp(self.rng.uniform(-spread, spread))
        scale = self.pick(scale, scale, 2 ** np.round(np.log2(scale)))
        zero_point = int(self.rng.integers(256)) - 128 * (dtype == "int8")
        return {"dtype": dtype, "scale": float(scale), "zero_point": zero_point * (dtype != "int16")}

    def input(self, shape, grid=None):
        return self.m.input(shape, **stored(grid or self.grid()))

    def image(self, channels, grid=None):
        return self.input((self.size(2), 4 + self.size(9), 4 + self.size(9), channels), grid)

    def activation(self):
        return {"fused_activation_function": self.pick(*ACTIVATIONS)}

    def window(self):
        return {"padding": self.pick("SAME", "VALID"), "stride_h": self.size(3), "stride_w": self.size(2)}

    def weights(self, shape, axis, x, may_be_int4=True):
        """With a bias and a grid for the result. XNNPACK refuses weights that arrive at run time."""
        channels, grid = shape[axis], self.grid(0.01)
        if self.dtype == "int8":
            grid["zero_point"] = 0
        output = self.grid(x["scale"] * grid["scale"] * 100 * np.sqrt(np.prod(shape) / channels), 1)
        if self.dtype == "int8" and self.pick(True, False):
            scales = grid["scale"] * self.rng.uniform(0.5, 2, channels)
            grid |= {"scale": scales, "zero_point": [0] * channels, "axis": axis}
        source = self.pick(self.m.random, self.m.random, self.m.input)
        if self.narrow and may_be_int4:
            source, grid = self.m.random, grid | {"dtype": "int4", "scale": grid["scale"] * 16}
        weights = source(shape, **stored(grid))
        scale = np.float32(x["scale"]) * np.float32(grid["scale"])
        bias = self.m.random((channels,), "int32", low=-9000, high=9000, quant=(scale, 0))
        return weights, bias, output


def conv(d, name):
    grid, channels, copies = d.grid(), d.size(9), d.pick(1, 1, 2)
    if name == "CONV_2D":
        shape, axis, options = (copies * d.size(9), d.size(3), d.size(3), channels), 0, {}
        channels *= copies
    else:
        shape, axis, options = (1, d.size(3), d.size(3), channels * copies), 3, {"depth_multiplier": copies}
    weights, bias, output = d.weights(shape, axis, grid)
    options |= d.window() | d.activation() | {"dilation_w_factor": d.size(2)}
    return d.m.op(name, d.image(channels, grid), weights, bias, shape=AN_IMAGE, **options, **stored(output))


def transpose_conv(d, name):
    grid, channels, filters, stride = d.grid(), d.size(9), d.size(9), d.size(3)
    weights, bias, output = d.weights((filters, d.size(4), d.size(4), channels), 0, grid, may_be_int4=False)
    x, shape = d.input((1, 5, 6, channels), grid), [1, 5 * stride, 6 * stride, filters]
    options = {"padding": "SAME", "stride_h": stride, "stride_w": stride} | d.activation()
    return d.m.op(name, shape, weights, x, *d.pick([bias], []), shape=shape, **options, **stored(output))


def dense(d, name):
    grid, depth = d.grid(), d.size(40)
    weights, bias, output = d.weights((d.size(40), depth), 0, grid)
    options = d.activation() | {"keep_num_dims": d.pick(True, False)}
    return d.m.op(
        name, d.input((2, d.size(20), depth), grid), weights, d.pick(bias, None), **options, **stored(output)
    )


def matmul(d, name):
    d.dtype, size, adjoints = (
        "int8",
        8 + d.size(20),
        {"adj_x": d.pick(True, False), "adj_y": d.pick(True, False)},
    )
    a, b = d.grid(), d.grid() | d.pick({}, {"zero_point": 0})
    right = d.pick(d.m.random, d.m.input)((*d.pick((), (3,)), size, size), **stored(b))
    return d.m.op(
        name, d.input((3, size, size), a), right, **adjoints, **stored(d.grid(a["scale"] * b["scale"] * 900))
    )


def binary(d, name):
    d.dtype = "int8" if name == "SQUARED_DIFFERENCE" else d.dtype
    is_sum = name in ("ADD", "SUB")
    a, b = d.grid(), d.grid(d.pick(0.05, 0.05, 1e-5) if is_sum else 0.05)
    output = d.grid(0.1 if is_sum else d.pick(0.3, 0.3, 200))
    if name in ("MAXIMUM", "MINIMUM"):
        b = output = a
    other = d.pick(d.m.random, d.m.input)(d.pick((3, 20, 37), (37,), (20, 1), (1,)), **stored(b))
    options = d.activation() if is_sum or name == "MUL" else {}
    return d.m.op(name, d.input((3, 20, 37), a), other, **options, **stored(output))


def unary(d, name):
    d.dtype = "int8" if name in ("ELU", "EXP", "ABS") else d.dtype
    grid = d.grid(0.01 if name == "EXP" else 0.05)
    output, lowest = d.pick(grid, d.grid(), d.grid()), -128 * (d.dtype == "int8")
    fixed = {
        "LOGISTIC": {"scale": 2**-8, "zero_point": lowest},
        "TANH": {"scale": 2**-7, "zero_point": lowest + 128},
    }
    options = {"LEAKY_RELU": {"alpha": d.pick(0.2, -0.7, 1e-3)}, "GELU": {"approximate": d.pick(True, False)}}
    return d.m.op(
        name, d.input((3, 501), grid), **options.get(name, {}), **stored(output | fixed.get(name, {}))
    )


def of_positives(d, name):
    """A variance has the lowest zero point. Below any other, a root raises."""
    d.dtype = "int8"
    grid = d.grid(d.pick(0.05, 1e-4, 3)) | ({} if name == "LOG" else {"zero_point": -128})
    root = np.sqrt(grid["scale"])
    scale = {"LOG": 0.05, "SQRT": root / 8, "RSQRT": 1 / root / 400}[name]
    return d.m.op(name, d.input((3, 501), grid), **stored(d.grid(scale)))


def quantize(d, name):
    source = d.pick("float32", "int8", "uint8", "int16")
    d.dtype = "int8" if source == "int16" else d.dtype
    grid = (
        {"dtype": source}
        if source == "float32"
        else d.grid(2e-4 if source == "int16" else 0.05, dtype=source)
    )
    return d.m.op(name, d.input((3, 501), grid), **stored(d.grid(d.pick(0.05, 0.05, 1e-4))))


def pool(d, name):
    grid = d.grid()
    if name == "AVERAGE_POOL_2D" and d.pick(True, False, False):
        x, size = d.input((1, 50, 52, 9), grid), {"filter_height": 50, "filter_width": d.pick(40, 50)}
    else:
        x, size = d.image(d.size(20), grid), {"filter_height": d.size(4), "filter_width": d.size(4)}
    return d.m.op(name, x, **size, **d.window(), **d.activation(), **stored(grid))


def resize(d, name):
    grid, options = d.grid(), d.pick({}, {"align_corners": True}, {"half_pixel_centers": True})
    return d.m.op(
        name, d.image(d.size(20), grid), [d.size(30), d.size(30)], shape=AN_IMAGE, **options, **stored(grid)
    )


def reduce(d, name):
    grid = d.grid()
    output = {"MEAN": d.pick(grid, d.grid()), "SUM": d.grid(1)}.get(name, grid)
    axes = d.pick([1, 2], [3], [-2], [0, 2])
    return d.m.op(name, d.image(d.size(40), grid), axes, keep_dims=d.pick(True, False), **stored(output))


def softmax(d, name):
    output = {"dtype": d.dtype, "scale": 2**-8, "zero_point": -128 * (d.dtype == "int8")}
    output = d.pick(output, output, {"dtype": "int16", "scale": 2**-16, "zero_point": -(2**15)})
    return d.m.op(name, d.input((d.size(40), d.pick(2, 12, 601))), beta=d.pick(1.0, 0.7), **stored(output))


def join(d, name):
    output, may_differ = d.grid(), (name, d.dtype) == ("CONCATENATION", "uint8")
    parts = [d.input((5, 33), d.pick(output, d.grid() if may_differ else output)) for _ in range(3)]
    return d.m.op(
        name, *parts, axis=d.pick(0, 1), **{"values_count": 3} if name == "PACK" else {}, **stored(output)
    )


def pad(d, name):
    grid = d.grid()
    fill = [d.m.random((), **stored(grid))] if name == "PADV2" else []
    return d.m.op(name, d.image(3, grid), [[0, 0], [1, 2], [d.size(3), 0], [0, 1]], *fill, **stored(grid))


_FAMILIES = {
    conv: "CONV_2D DEPTHWISE_CONV_2D",
    transpose_conv: "TRANSPOSE_CONV",
    dense: "FULLY_CONNECTED",
    matmul: "BATCH_MATMUL",
    binary: "ADD SUB MUL SQUARED_DIFFERENCE PRELU MAXIMUM MINIMUM",
    unary: "LOGISTIC TANH ELU EXP GELU HARD_SWISH LEAKY_RELU RELU RELU6 RELU_N1_TO_1 RELU_0_TO_1 ABS",
    of_positives: "LOG SQRT RSQRT",
    quantize: "QUANTIZE",
    pool: "MAX_POOL_2D AVERAGE_POOL_2D",
    resize: "RESIZE_BILINEAR RESIZE_NEAREST_NEIGHBOR",
    reduce: "MEAN SUM REDUCE_MAX REDUCE_MIN",
    softmax: "SOFTMAX",
    join: "CONCATENATION PACK",
    pad: "PAD PADV2",
}
OPS = {name: family for family, names in _FAMILIES.items() for name in names.split()}


def random_op(m, name, seed):
    return OPS[name](Draw(m, seed), name)
