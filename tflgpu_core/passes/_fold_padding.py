"""window(pad(x, c)) = window(x) with a wider margin, where a skipped tap counts as c"""

from __future__ import annotations

from dataclasses import replace

from tflgpu_core.graph.ir import Node
from tflgpu_core.passes.rewrite import Context
from tflgpu_kernels.primitives.formula import DType, Map, Step, View, row_major_strides
from tflgpu_kernels.primitives.kinds import Conv, Depthwise, Pool, neutral_element


def fold_padding(node: Node, context: Context) -> Node | None:
    primitive = node.primitive
    if not isinstance(primitive, Conv | Depthwise | Pool):
        return None
    pad = context.producer(node.inputs[0])
    if pad is None or not isinstance(pad.primitive, Map) or pad.primitive.shape != primitive.image:
        return None
    load = _padded_load(pad, pad.primitive, _skipped_tap(primitive, pad.output.dtype))
    if load is None or load.view is None or load.view.box is None:
        return None
    batch, _, _, channels = primitive.image
    images, (top, bottom), (left, right), depth = load.view.box
    image = (batch, bottom - top, right - left, channels)
    strides = row_major_strides(image)
    source = pad.inputs[load.slot]
    if (images, depth) != ((0, batch), (0, channels)) or not 0 < source.size == batch * strides[0]:
        return None
    if load.view.strides != strides or load.view.offset != -top * strides[1] - left * strides[2]:
        return None
    before = primitive.window.before
    window = replace(primitive.window, before=(before[0] + top, before[1] + left))
    unpadded = replace(primitive, image=image, window=window)
    return Node(unpadded, (source, *node.inputs[1:]), node.output, node.sources | pad.sources)


def _skipped_tap(primitive: Conv | Depthwise | Pool, dtype: DType) -> float:
    if isinstance(primitive, Pool):
        return neutral_element(primitive.combiner, dtype)
    return primitive.zero_points[0] if primitive.zero_points else 0


def _padded_load(pad: Node, formula: Map, fill: float) -> Step | None:
    """The load of the image, if the formula does nothing but put `fill` around that."""
    match formula.steps:
        case [Step(op="load") as load] if fill == 0:
            return load
        case [
            Step(op="inside", view=View(box=box)),
            Step(op="load", view=View(box=loaded)) as load,
            Step(op="load", view=View(box=None), slot=slot),
            Step(op="select", args=(0, 1, 2)),
        ] if box == loaded:
            data = pad.inputs[slot].data
            return load if data is not None and data.size == 1 and data.item() == fill else None
        case _:
            return None
