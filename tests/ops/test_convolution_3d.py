"""Convolutions of volumes."""

from host_tester import error_test, host_test
from tester import table_test


def geometry(stride, dilation):
    strides = {f"stride_{axis}": step for axis, step in zip("dhw", stride, strict=True)}
    return strides | {f"dilation_{axis}_factor": step for axis, step in zip("dhw", dilation, strict=True)}


def conv(size, padding, stride=(1, 1, 1), dilation=(1, 1, 1), channels=(3, 3), bias=True, **options):
    def build(m):
        operands = m.input((2, 7, 6, 5, channels[0])), m.random((*size, channels[1], 5)), m.random((5,))
        return m.op(
            "CONV_3D", *operands[: 2 + bias], padding=padding, **geometry(stride, dilation), **options
        )

    return build


def transposed(volume, result, size, padding, stride, dilation=(1, 1, 1)):
    def build(m):
        operands = [2, *result, 5], m.random((*size, 5, 3)), m.input((2, *volume, 3)), m.random((5,))
        return m.op(
            "CONV_3D_TRANSPOSE", *operands, dtype="float32", padding=padding, **geometry(stride, dilation)
        )

    return build


ON_DEVICE = {
    "strided and padded": conv((3, 2, 3), "SAME", (2, 1, 2), fused_activation_function="RELU6"),
    "transposed": transposed((3, 2, 4), (6, 4, 4), (3, 3, 2), "SAME", (2, 2, 1)),
}
test_on_device = table_test(ON_DEVICE)
test_on_host = host_test(
    {
        "dilated": conv((2, 3, 2), "VALID", dilation=(3, 2, 1)),
        "dilated and padded": conv((4, 1, 2), "SAME", (1, 2, 1), (2, 1, 3)),
        "pointwise with planes left over": conv((1, 1, 1), "VALID", (4, 1, 1), bias=False),
        "one channel": conv((1, 3, 3), "SAME", channels=(1, 1)),
        "transposed without padding": transposed((2, 3, 2), (6, 7, 4), (2, 3, 3), "VALID", (3, 2, 1)),
        "transposed and dilated": transposed((3, 3, 2), (5, 3, 6), (3, 2, 2), "SAME", (2, 1, 3), (2, 3, 1)),
    }
)
test_inconsistent_ops = error_test(
    {
        "its weights take 4 channels, but its input has 3": conv((1, 1, 1), "SAME", channels=(3, 4)),
        "must all be positive": conv((1, 1, 1), "SAME", (0, 1, 1)),
        "does not fit its input and weights": transposed((3, 2, 4), (9, 4, 4), (3, 3, 2), "SAME", (2, 2, 1)),
    }
)
