"""MediaPipe's ops for attention, against their expansions in builtin ops and against plain geometry."""

import functools

import numpy as np
import pytest

from front_ends import attention, crop_around, cropped, mapped_back
from host_tester import error_test, host_test, refusal_test, run_on_host
from judging import failures, judge, plant_in_lowering
from models import ModelBuilder
from tester import Case, table_test
from tflgpu_core.errors import InterpreterError
from tflgpu_core.planning.plan import make_plan
from tflgpu_core.targets.litert_cpu import LiteRtCpu
from tflgpu_core.tflite.reader import read_model

MATRIX = (1, 4, 4)


def in_builtins(content, inputs, kernel_set="builtin"):
    return LiteRtCpu(kernel_set).load(make_plan(read_model(content))).run(list(inputs))


def expanded(build, inputs=None):
    def expected(*arrays):
        m = ModelBuilder()
        return in_builtins(m.build(build(m)), arrays)

    return Case(build, inputs, expected)


def matrix_of(shape=(1, 6, 3), **options):
    return lambda m: crop_around(m, m.input(shape), **options)


def points_of(shape, matrix=MATRIX):
    return lambda m: mapped_back(m, m.input(shape), m.input(matrix))


def crop_of(shape, size):
    return lambda m: cropped(m, m.input(shape), m.input(MATRIX), size)


def affine(rows):
    return np.float32([[*([a, b, 0, shift] for a, b, shift in rows), [0, 0, 1, 0], [0, 0, 0, 1]]])


def sampled(shape, size, rows):
    return expanded(crop_of(shape, size), lambda rng: [np.float32(rng.normal(size=shape)), affine(rows)])


TURNED = [(0.9, -0.4, 1.3), (0.5, 1.1, -1.2)]
test_on_the_device = table_test(
    {
        "matrix": expanded(matrix_of(angle=0.4)),
        "points": expanded(points_of((1, 9, 3))),
        "crop": sampled((1, 8, 6, 5), (5, 7), TURNED),
    }
)

test_shapes_and_options = host_test(
    {
        **{f"angle {angle}": expanded(matrix_of(angle=angle)) for angle in (0.0, -2.0, np.pi / 2)},
        "one landmark": expanded(matrix_of(subset=[5])),
        "ends that coincide": expanded(matrix_of(ends=(2, 2), angle=1.0)),
        "flat landmarks": expanded(matrix_of((1, 1, 18))),
        "two coordinates": expanded(points_of((1, 5, 2), (1, 1, 4, 4))),
        "mirrored": sampled((1, 4, 6, 1), (6, 4), [(-1, 0, 6), (0, 1, 0)]),
        "enlarged": sampled((1, 3, 2, 4), (9, 11), [(0.21, 0, 0), (0, 0.3, 0)]),
        "one pixel": sampled((1, 1, 1, 3), (2, 2), [(1, 0, 0), (0, 1, 0)]),
        "far outside": sampled((1, 3, 3, 1), (2, 2), [(1e20, 0, 0), (0, -1e20, 0)]),
    }
)

test_errors = error_test(
    {
        "names landmark 6, but there are 6": matrix_of(subset=[0, 6]),
        "names landmark -1": matrix_of(ends=(-1, 2)),
        "subset_idxs are empty": matrix_of(subset=[]),
        "scale_y must be positive": matrix_of(scale=(1.0, 0.0)),
        "output_width must be positive": matrix_of(size=(0, 4)),
        "must have rank 3": matrix_of((1, 18)),
        "2 or 3 coordinates, not 4": points_of((1, 5, 4)),
        "one 4×4 matrix, not [1, 3, 3]": points_of((1, 5, 2), (1, 3, 3)),
        "must declare a shape of rank 4": lambda m: m.custom(
            "TransformTensorBilinear", m.input((1, 2, 2, 1)), m.input(MATRIX), version=2
        ),
    }
)
test_refusals = refusal_test({"version must be 2": matrix_of(version=1), "batch 1": points_of((2, 5, 2))})

RUNS = [run_on_host, *(functools.partial(in_builtins, kernel_set=k) for k in ("xnnpack", "builtin_ref"))]


@pytest.mark.parametrize("run", RUNS)
def test_the_corners_of_a_crop_map_to_those_of_the_landmarks_box(m, run):
    corners = np.float32([[[1, 1, 7], [5, 4, 8], [-5, 9, 9], [-1, 12, 6]]])  # 5 by 10, and turned.
    matrix = crop_around(m, m.input(corners.shape), range(4), (0, 1), scale=(1.0, 1.0), size=(2, 3))
    pixels = m.constant([[[0.0, 0, 7], [2, 0, 8], [0, 3, 9], [2, 3, 6]]])
    np.testing.assert_allclose(run(m.build(mapped_back(m, pixels, matrix)), [corners])[0], corners, atol=1e-5)


@pytest.mark.parametrize("run", RUNS)
def test_a_crop_is_zero_beyond_the_centres_of_the_edge(m, run):
    image = np.float32([[10, 20, 40], [50, 60, 80]]).reshape(1, 2, 3, 1)
    (crop,) = run(m.build(crop_of(image.shape, (3, 2))(m)), [image, affine([(1, 0, 0.25), (0, 1, 0)])])
    assert crop[0, :, :, 0].tolist() == [[12.5, 25, 0], [52.5, 65, 0]]


@pytest.mark.parametrize(
    ("build", "cause"),
    [(matrix_of(version=1), "unresolved custom op"), (points_of((2, 5, 2)), "a batch of 1")],
)
def test_what_mediapipe_does_not_define_has_no_reference(m, build, cause):
    with pytest.raises(InterpreterError, match=cause):
        LiteRtCpu("builtin").load(make_plan(read_model(m.build(build(m))))).run([np.ones((1, 6, 3), "f")])


@pytest.mark.parametrize("kept", [(), ("TransformTensorBilinear",)])
def test_the_verdict_names_its_reference(m, device, kept):
    verdict = judge(m.build(attention(m)), device, op_by_op=True, plan={"keep_on_cpu": kept})
    assert (verdict.status, verdict.reference) == ("passed", "builtin+mediapipe_in_builtins+op_by_op")


def test_a_wrong_lowering_is_found(m, device, monkeypatch):
    plant_in_lowering(monkeypatch, "TransformTensorBilinear", lambda crop: crop * 1.01)
    verdict = judge(m.build(attention(m)), device)
    assert (verdict.status, [place.op_index for place in failures(verdict, "op")]) == ("mismatch", [2])
