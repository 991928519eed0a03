"""aeq.hadamard_rotation."""

from host_tester import error_test, host_test, refusal_test
from scatters import rotation
from tester import Case, table_test


def rotated(shape, size):
    """The reference kernels lack the op."""
    return Case(rotation(shape, size), kernel_set="builtin")


test_on_the_device = table_test(
    {"one product": rotated((3, 32), 16), "two products": rotated((1, 3, 256), 128)}
)
test_broadly = host_test(
    {f"blocks of {1 << n}": rotated((2, 3, 2 << n), 1 << n) for n in (0, 1, 6, 7, 11, 13)}
)
test_errors = error_test(
    {"not a FlexBuffers map": lambda m: m.custom("aeq.hadamard_rotation", m.input((2, 4)))}
)
test_refusals = refusal_test(
    {
        "rank 2 or 3": rotation((2, 2, 2, 4), 4),
        "whole blocks": rotation((2, 6), 4),
        "a power of two": rotation((2, 6), 6),
    }
)
