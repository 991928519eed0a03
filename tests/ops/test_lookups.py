"""BUCKETIZE, HASHTABLE_LOOKUP and EMBEDDING_LOOKUP_SPARSE."""

import numpy as np
import pytest

from host_tester import error_test, host_test, refusal_test, run_on_host
from scatters import bags, bucketize, hashtable_lookup
from tester import Case, table_test
from tflgpu_core import OperandError

ENTRIES = [[0, 0], [0, 1], [2, 0], [3, 0], [3, 1], [3, 2]]
EDGES = np.float32([np.nan, -np.inf, np.inf, -2, -0.0, 0, 0.5, 1, 2, 3])

test_on_the_device = table_test(
    {
        "few boundaries": bucketize((3, 11), [-2, 0, 0, 1.5]),
        "many boundaries": bucketize((3, 11), np.arange(-10, 11) / 4),
        "HASHTABLE_LOOKUP": hashtable_lookup([-7, -1, 0, 4, 8], (5,)),
        "EMBEDDING_LOOKUP_SPARSE": bags(ENTRIES, [5, 3], (9,), "mean"),
    }
)
test_broadly = host_test(
    {
        **{
            f"{count} boundaries of {of}": bucketize((2, 50), np.linspace(-5, 5, count).round(1), of)
            for count in (1, 2, 16, 17, 32, 101)
            for of in ("float32", "int32", "int64")
        },
        **{
            f"on {count} boundaries and beyond": Case(
                bucketize(EDGES.shape, np.repeat([-2, 0, 2], count // 3)), lambda rng: [EDGES]
            )
            for count in (3, 30)
        },
        "a scalar's bucket": bucketize((), range(-9, 9)),
        "one key": hashtable_lookup([3], ()),
        **{f"rows of {of}": hashtable_lookup([*range(-8, 9, 2)], (2, 3), of) for of in ("uint8", "int64")},
        **{f"bags by {name}": bags(ENTRIES, [5, 3], (2, 3), name) for name in ("sum", "mean", "sqrtn")},
        "a grid of bags": bags([[0, 1, 0], [0, 1, 1], [1, 0, 0]], [2, 2, 2], (3,), "mean"),
        "one entry": bags([[1, 0]], [2, 1], (3,), "sqrtn"),
        "a sum in any order": bags(ENTRIES[::-1], [5, 3], (3,), "sum"),
    }
)
test_errors = error_test(
    {
        "its boundaries must be sorted": bucketize((3,), [1, 0]),
        "its ids, indices, weights and table do not match": bags(ENTRIES, [5, 3, 1], (3,), "sum"),
    }
)
test_refusals = refusal_test({"rise strictly": hashtable_lookup([1, 1, 2], ())})


@pytest.mark.parametrize(("entries", "cause"), [(ENTRIES[::-1], "out of order"), ([[5, 0]], "out of range")])
def test_entries_that_make_no_sparse_tensor_raise(m, entries, cause):
    content = m.build(bags(entries, [5, 3], (3,), "mean")(m))
    with pytest.raises(OperandError, match=cause):
        run_on_host(content, [np.int32(0), np.int32(0), np.ones((7, 3), np.float32)])
