"""SVDF in float and hybrid, over several runs and after a reset."""

from recurrent_models import BY_ACTIVATION, HYBRID, MODES, Svdf, combinations, ones

from host_tester import error_test
from stateful import stepping_test

SIZES = {
    "rank 2": {},
    "rank 1": {"rank": 1, "batch": 1},
    "memory of 1": {"memory": 1},
    "no bias": {"bias": False},
}

test_sizes = stepping_test(combinations(Svdf, SIZES, MODES, activation="RELU"))
test_activations = stepping_test(combinations(Svdf, BY_ACTIVATION))
test_on_the_device = stepping_test({"float": Svdf(), "hybrid": Svdf(**HYBRID["symmetric"])}, on_device=True)


def with_rank(rank):
    def build(m):
        return m.op(
            "SVDF", m.input((1, 3)), m.random((4, 3)), m.random((4, 2)), None, m.variable((1, 8)), rank=rank
        )

    return build


test_errors = error_test(
    {
        "its rank 3 does not divide its 4 filters": with_rank(3),
        "its rank 0 does not divide": with_rank(0),
        "feature weights tensor (input 1) must have the shape [10, 6]": Svdf(replace={1: ones(10, 5)}),
        "time weights tensor (input 2) must have the shape [10, 4]": Svdf(replace={2: ones(5, 4)}),
        "bias tensor (input 3) must have the shape [5]": Svdf(replace={3: ones(10)}),
        "state tensor (input 4) is missing": Svdf(replace={4: None}),
        "state tensor (input 4) must hold 2 rows of 40": Svdf(replace={4: lambda m: m.variable((2, 20))}),
    }
)
