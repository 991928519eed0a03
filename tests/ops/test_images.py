"""Pools, resizes and MediaPipe's image ops."""

import itertools
import struct

import numpy as np

from host_tester import error_test, host_test, refusal_test
from tester import Case, table_test

INT8 = {"dtype": "int8", "quant": (0.037, -5)}
UINT8 = {"dtype": "uint8", "quant": (0.11, 131)}
SAME, VALID = 1, 2


def pool(name, size, stride, padding, shape=(2, 7, 9, 5), activation="NONE", **kind):
    geometry = dict(
        zip(("filter_height", "filter_width", "stride_h", "stride_w"), (*size, *stride), strict=True)
    )
    return lambda m: m.op(
        name, m.input(shape, **kind), padding=padding, fused_activation_function=activation, **geometry
    )


def resize(name, size, option=None, **kind):
    return lambda m: m.op(name, m.input((2, 4, 6, 5), **kind), list(size), **{option: True} if option else {})


def window(size, stride=None, padding=VALID, activation=0):
    return struct.pack("<10i", padding, *(stride or size)[::-1], *size[::-1], activation, 0, 0, 0, 0)


def argmax_pool(shape, *geometry, **keywords):
    return lambda m: m.custom(
        "MaxPoolingWithArgmax2D", m.input(shape), options=window(*geometry, **keywords), outputs=2
    )


def argmax_case(shape, size, stride, padding):
    def expected(x):
        counts, fronts = [], []
        for extent, taps, step in zip(shape[1:3], size, stride, strict=True):
            counts.append(-(-extent // step) if padding == SAME else (extent - taps) // step + 1)
            fronts.append(max((counts[-1] - 1) * step + taps - extent, 0) // 2)
        padded = np.pad(
            x, [(0, 0), (fronts[0], size[0]), (fronts[1], size[1]), (0, 0)], constant_values=-np.inf
        )
        views = np.lib.stride_tricks.sliding_window_view(padded, size, (1, 2))
        taps = views[:, :: stride[0], :: stride[1]][:, : counts[0], : counts[1]]
        taps = taps.reshape(*taps.shape[:4], -1)
        return [taps.max(-1), taps.argmax(-1).astype(np.float32)]

    return Case(argmax_pool(shape, size, stride, padding), expected=expected)


def pool_and_unpool(m):
    """Other values go back than were pooled, so that it shows which of equal maxima was chosen."""
    small, options = (2, 3, 2, 5), window((2, 3))
    pooled, picks = m.custom(
        "MaxPoolingWithArgmax2D", m.input((2, 6, 6, 5)), options=options, outputs=2, shape=small
    )
    return pooled, m.custom("MaxUnpooling2D", m.input(small), picks, options=options, shape=(2, 6, 6, 5))


def unpool(picks_shape, *geometry):
    return lambda m: m.custom(
        "MaxUnpooling2D", m.input((1, 1, 3, 1)), m.input(picks_shape), options=window(*geometry)
    )


def resample(image, points):
    """Sums every pixel, weighted by a tent around the point."""
    rows, columns = (
        np.maximum(1 - np.abs(points[..., axis, None] - np.arange(extent)), 0)
        for axis, extent in ((1, image.shape[1]), (0, image.shape[2]))
    )
    return [np.einsum("nijy,nijx,nyxc->nijc", rows, columns, image).astype(np.float32)]


def resampler_inputs(rng):
    points = rng.uniform(-2, 7, (2, 5, 6, 2)).astype(np.float32)
    points[0, 0] = [[0, 0], [4, 3], [-1, 2], [1e30, 1], [2, -np.inf], [5, 4]]
    return [rng.uniform(-4, 4, (2, 4, 5, 3)).astype(np.float32), points]


ON_DEVICE = {
    "max pool": pool("MAX_POOL_2D", (3, 2), (2, 1), "SAME", activation="RELU_N1_TO_1"),
    "quantised max pool": pool("MAX_POOL_2D", (2, 2), (2, 2), "VALID", (2, 7, 9, 19), **INT8),
    "average pool": pool("AVERAGE_POOL_2D", (3, 4), (1, 2), "SAME", (2, 7, 9, 19), "RELU"),
    "global average pool": pool("AVERAGE_POOL_2D", (7, 9), (1, 1), "VALID", **UINT8),
    "l2 pool": pool("L2_POOL_2D", (2, 3), (2, 2), "SAME"),
    "bilinear, aligned corners": resize("RESIZE_BILINEAR", (7, 13), "align_corners"),
    "bilinear, half pixels": resize("RESIZE_BILINEAR", (9, 4), "half_pixel_centers"),
    "nearest": resize("RESIZE_NEAREST_NEIGHBOR", (7, 5), "half_pixel_centers"),
    "nearest by whole factors": resize("RESIZE_NEAREST_NEIGHBOR", (8, 18), **INT8),
    "argmax pool with overlap": argmax_case((2, 5, 7, 3), (3, 2), (2, 2), SAME),
    "pool and unpool with ties": Case(
        pool_and_unpool,
        inputs=lambda rng: [
            rng.integers(0, 3, (2, 6, 6, 5)).astype(np.float32),
            rng.random((2, 3, 2, 5), np.float32),
        ],
        kernel_set="xnnpack",
    ),
    "unpool by inexact and bad indices": Case(
        unpool((1, 1, 3, 1), (2, 2), None, SAME),
        inputs=lambda rng: [np.float32(row).reshape(1, 1, 3, 1) for row in ([5, 6, 7], [1.1, 4, 2])],
        expected=lambda *_: [np.float32([[0, 5, 0, 0, 0, 0], [0, 0, 0, 0, 7, 0]]).reshape(1, 2, 6, 1)],
    ),
    "resampler": Case(
        lambda m: m.custom("Resampler", m.input((2, 4, 5, 3)), m.input((2, 5, 6, 2))),
        resampler_inputs,
        resample,
    ),
}
test_on_device = table_test(ON_DEVICE)

KINDS = {"float32": {}, "int8": INT8, "uint8": UINT8}
POOLS = {
    f"{name} {size} by {stride}, {padding}, {kind}": pool(
        name, size, stride, padding, activation=activation, **KINDS[kind]
    )
    for name, padding, kind in itertools.product(
        ("MAX_POOL_2D", "AVERAGE_POOL_2D", "L2_POOL_2D"), ("SAME", "VALID"), KINDS
    )
    for size, stride, activation in (
        ((1, 1), (2, 3), "NONE"),
        ((4, 3), (3, 1), "RELU6"),
        ((7, 9), (7, 9), "NONE"),
    )
    if name != "L2_POOL_2D" or kind == "float32"
}
RESIZES = {
    f"{name} to {size}, {option}, {kind}": resize(name, size, option, **KINDS[kind])
    for name, size, option, kind in itertools.product(
        ("RESIZE_BILINEAR", "RESIZE_NEAREST_NEIGHBOR"),
        ((1, 1), (3, 4), (4, 6), (8, 12), (7, 11), (13, 5)),
        (None, "align_corners", "half_pixel_centers"),
        ("float32", "uint8"),
    )
}
ARGMAX = {
    f"argmax pool {size} by {stride}, padding {padding}": argmax_case((2, 9, 8, 3), size, stride, padding)
    for size, stride in (((1, 1), (1, 1)), ((2, 2), (2, 2)), ((5, 4), (1, 3)))
    for padding in (SAME, VALID)
}
test_on_host = host_test(POOLS | RESIZES | ARGMAX)

test_inconsistent_ops = error_test(
    {
        "must all be positive": pool("MAX_POOL_2D", (2, 2), (0, 1), "SAME"),
        "must have rank 4": pool("AVERAGE_POOL_2D", (2, 2), (1, 1), "SAME", (4, 4)),
        "cannot resize to 0×3": resize("RESIZE_NEAREST_NEIGHBOR", (0, 3)),
        "exclude each other": lambda m: m.op(
            "RESIZE_BILINEAR", m.input((1, 2, 2, 1)), [3, 3], align_corners=True, half_pixel_centers=True
        ),
        "its custom options have 0 bytes": lambda m: m.custom(
            "MaxPoolingWithArgmax2D", m.input((1, 2, 2, 1))
        ),
        "its padding is 0": argmax_pool((1, 2, 2, 1), (2, 2), padding=0),
        "must be positive": unpool((1, 1, 3, 1), (0, 2)),
        "its indices have the shape [3]": unpool((3,), (2, 2)),
        "its points must have the shape [1, ..., 2]": lambda m: m.custom(
            "Resampler", m.input((1, 2, 2, 1)), m.input((1, 2, 2, 3))
        ),
    }
)
test_refusals = refusal_test(
    {
        "the size must be known": lambda m: m.op(
            "RESIZE_BILINEAR", m.input((1, 2, 2, 1)), m.input((2,), "int32")
        ),
        "tensors must have at most": resize("RESIZE_BILINEAR", (2**30, 2**30)),
        "there must be no fused activation": argmax_pool((1, 2, 2, 1), (2, 2), activation=1),
        "the window must have at most": argmax_pool((1, 20, 20, 1), (20, 20)),
        "the window must equal the stride": unpool((1, 1, 3, 1), (3, 3), (2, 2)),
    }
)
