"""The custom GRU op, which no stock interpreter runs, against a NumPy cell."""

import numpy as np
from recurrent_models import ones, sigmoid

from host_tester import error_test, host_test
from tester import Case, table_test


def gru(time=4, batch=2, inputs=3, units=5, replace=None, outputs=2):
    rng, depth = np.random.default_rng(0), inputs + units
    shapes = (2 * units, depth), (2 * units,), (units, depth), (units,)
    parameters = [rng.uniform(-0.5, 0.5, shape) for shape in shapes]

    def build(m):
        operands = [m.input((time, batch, inputs)), m.input((batch, units)), *parameters]
        for position, other in (replace or {}).items():
            operands[position] = other and other(m)
        return m.custom("UNIDIRECTIONAL_SEQUENCE_GRU", *operands, outputs=outputs)

    def expected(sequence, hidden):
        (gate_weights, gate_bias, candidate_weights, candidate_bias), steps = parameters, []
        for x in sequence:
            reset, update = np.hsplit(sigmoid(np.hstack([x, hidden]) @ gate_weights.T + gate_bias), 2)
            candidate = np.tanh(np.hstack([x, reset * hidden]) @ candidate_weights.T + candidate_bias)
            hidden = (1 - update) * candidate + update * hidden
            steps.append(hidden)
        return [np.float32(steps), np.float32(hidden)]

    return Case(build, expected=expected)


test_sizes = host_test({"one step": gru(time=1), "ones": gru(2, 1, 1, 1), "long": gru(40, 3, 9, 16)})
test_on_the_device = table_test({"sequence": gru()})

BROKEN = {
    "input tensor (input 0) must have rank 3": gru(replace={0: lambda m: m.input((2, 3))}),
    "input state tensor (input 1) must have rank 2": gru(replace={1: ones(10)}),
    "input state tensor (input 1) must have the shape [2, 5]": gru(replace={1: ones(1, 5)}),
    "input state tensor (input 1) is missing": gru(replace={1: None}),
    "gate weights tensor (input 2) must have the shape [10, 8]": gru(replace={2: ones(10, 7)}),
    "gate weights tensor (input 2) must be FLOAT32": gru(replace={2: ones(10, 8, dtype="int8")}),
    "gate bias tensor (input 3) must have the shape [10]": gru(replace={3: ones(5)}),
    "candidate weights tensor (input 4) must have the shape [5, 8]": gru(replace={4: ones(10, 8)}),
    "candidate bias tensor (input 5) must have the shape [5]": gru(replace={5: ones(1, 5)}),
    "must have 6 inputs and 2 outputs, not 6 and 1": gru(outputs=1),
}
test_errors = error_test({message: case.build for message, case in BROKEN.items()})
