"""What Oclgrind watches: ops that take positions at run time, fed the worst that their types hold.

oclgrind python wild_indices.py
"""

import struct

import numpy as np
import pyopencl as cl

from loops import set_item, update_item, while_
from models import ModelBuilder
from tflgpu_core.planning.plan import make_plan
from tflgpu_core.planning.transform import transform
from tflgpu_core.targets.opencl.runtime.program import Program, traits_of
from tflgpu_core.targets.opencl.runtime.residents import Residents
from tflgpu_core.tflite.reader import read_model


def loop_beyond_its_list(m, write):
    def step(g, i, n, items, x):
        return g.op("ADD", i, 1), n, write(g, items, i, g.op("ADD", x, g.op("GATHER", items, i))), x

    length = m.op("MINIMUM", m.input((), "int32"), 6, shape=())
    initial = [m.constant(-2), length, m.input((2, 3)), m.input((3,))]
    return while_(m, initial, lambda g, i, n, *_: g.op("LESS", i, n, dtype="bool"), step)[2]


def build():
    m = ModelBuilder()
    x, image = m.input((3, 5)), m.input((1, 2, 3, 2))
    outputs = [loop_beyond_its_list(m, write) for write in (set_item, update_item)]
    for dtype in ("int32", "int64"):
        pair = m.input((2,), dtype)
        outputs += [
            m.op("GATHER", x, pair, axis=1),
            m.op("GATHER_ND", x, m.input((3, 2), dtype)),
            m.op("SLICE", x, pair, np.array([2, 2], dtype)),
            m.op("DYNAMIC_UPDATE_SLICE", x, m.input((2, 2)), pair),
            m.op("DYNAMIC_UPDATE_SLICE", m.op("SQUARE", m.input((8, 5))), m.input((2, 5)), pair),
            m.op("SPARSE_TO_DENSE", m.input((3, 2), dtype), [3, 5], m.input((3,)), 0.0, dtype="float32"),
            m.op("REVERSE_SEQUENCE", x, m.input((3,), dtype), seq_dim=1),
            m.op("ONE_HOT", pair, 4, 1.0, 0.0, axis=-1, dtype="float32"),
        ]
    outputs += [
        m.op("EMBEDDING_LOOKUP", m.input((4,), "int32"), x, dtype="float32"),
        m.op("UNSORTED_SEGMENT_MAX", x, m.input((3,), "int32"), 4),
        m.custom("Resampler", image, m.input((1, 2, 4, 2))),
        m.custom("MaxUnpooling2D", image, m.input(image.shape), options=struct.pack("<6i", 2, 2, 2, 2, 2, 0)),
        m.op("TOPK_V2", m.input((2, 21)), 19, outputs=[m.tensor(), m.tensor(dtype="int32")])[0],
        m.op("MAX_POOL_2D", image, filter_width=2**31 - 1, filter_height=2**31 - 1),
        m.op("CONV_2D", image, m.random((1, 3, 3, 2)), None, dilation_h_factor=2**26, stride_w=2**26),
    ]
    return m.build(*outputs)


def wild(rng, value):
    if value.dtype.kind == "f":
        choices = [np.nan, np.inf, -np.inf, 3e38, -3e38, 2**31, -1, -0.5, 0, 1.5, 2, 3]
    else:
        limits = np.iinfo(value.dtype)
        choices = [limits.min, limits.max, limits.max // 2 + 2, -1, 0, 2, 3, 5]
    return np.asarray(rng.choice(np.array(choices, value.dtype), value.shape))


if __name__ == "__main__":
    plan, rng = make_plan(read_model(build())), np.random.default_rng(0)
    assert plan.coverage.gpu_ops == plan.coverage.total_ops, [op for op in plan.ops if op.reasons]
    (graph,), device = transform(plan).graphs, cl.get_platforms()[0].get_devices()[0]
    for schedule in ("cpu", "gpu"):
        traits = traits_of(device, schedule)
        program = Program([graph], device, traits, "fp32", Residents(device, traits, share_memory=False))
        for _ in range(12):
            program.executors[0].run([wild(rng, value) for value in graph.inputs])
    print(device.platform.name)
