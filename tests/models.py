"""Builds small .tflite files.

    m = ModelBuilder()
    x = m.input((1, 8, 8, 3))
    y = m.op("CONV_2D", x, m.random((5, 3, 3, 3)), m.random((5,)), stride_w=2, padding="VALID")
    content = m.build(y, m.op("MEAN", y, [1, 2], keep_dims=True))

A build on the device costs far more than a run, so let many independent ops share one model.
"""

import numpy as np
from ai_edge_litert import schema_py_generated as schema

from tflgpu_core.tflite.editor import GraphEditor
from tflgpu_core.tflite.model import PACKED_BITS


class GraphBuilder(GraphEditor):
    """Adds seeded constants, packed ones and blockwise ones."""

    def __init__(self, file, rng):
        super().__init__(file)
        self.model, self.rng = self.file.tables, rng

    def subgraph(self):
        return GraphBuilder(self.file, self.rng)

    def constant(self, values, dtype=None, **keywords):
        if not (bits := PACKED_BITS.get(str(dtype).upper())):
            return super().constant(values, dtype, **keywords)
        array = np.asarray(values)
        fields = np.pad(array.ravel(), (0, -array.size % (8 // bits))).astype(np.uint8) & (1 << bits) - 1
        packed = (fields.reshape(-1, 8 // bits) << np.arange(0, 8, bits)).sum(1).astype(np.uint8)
        return self.tensor(array.shape, dtype, data=packed.tobytes(), **keywords)

    def with_details(self, tensor, details):
        kind = getattr(schema.QuantizationDetails, type(details).__name__[:-1])
        self.table.tensors[tensor.index].quantization = schema.QuantizationParametersT(
            detailsType=kind, details=details
        )
        return tensor

    def blockwise(self, steps, dtype, block, scales, zero_points=None):
        """`block` is a shape, or a size for the older form. The tables are tensors or arrays."""
        tables = [self.constant(x) if isinstance(x, np.ndarray) else x for x in (scales, zero_points)]
        sizes = (block, None) if isinstance(block, int) else (0, list(block))
        details = schema.BlockwiseQuantizationT(*(table.index if table else -1 for table in tables), *sizes)
        return self.with_details(self.constant(steps, dtype), details)

    def random(self, shape, dtype="float32", *, low=None, high=None, **keywords):
        """A seeded constant, uniform in [low, high]: by default ±1, or what an integer type holds of ±127."""
        if "float" in str(dtype):
            values = self.rng.uniform(-1 if low is None else low, 1 if high is None else high, shape)
        else:
            limits = {"uint8": (0, 255), "int4": (-7, 7), "bool": (0, 1)}.get(str(dtype), (-127, 127))
            low, high = limits[0] if low is None else low, limits[1] if high is None else high
            values = self.rng.integers(low, high, shape, endpoint=True)
        return self.constant(values, dtype, **keywords)


class ModelBuilder(GraphBuilder):
    """Subgraph 0, and the file around it. `model` is the `schema.ModelT`, for tests that need more."""

    def __init__(self, seed=0):
        super().__init__(None, np.random.default_rng(seed))
