"""RNN and its two sequence forms, over several runs and after a reset."""

from recurrent_models import BY_ACTIVATION, FORMS, HYBRID, LAYOUTS, LINKS, MODES, Rnn, combinations, ones

from host_tester import error_test
from stateful import stepping_test


def litert_is_no_guide(cell):
    if cell.form != "bidirectional":
        return False
    hybrid, other_depth = cell.weights != "float32", cell.aux_inputs is not None
    if cell.time_major:
        # The hybrid kernel runs the whole sequence once per step. Both step through aux by the input's depth.
        return hybrid or other_depth
    return cell.aux == "backward input" or (hybrid and other_depth)  # The backward pass reads the input.


def case(**options):
    cell = Rnn(**options)
    return cell.case(use_reference=litert_is_no_guide(cell))


test_one_direction = stepping_test(combinations(case, FORMS, MODES))
test_activations = stepping_test(combinations(case, FORMS, BY_ACTIVATION))
test_bidirectional = stepping_test(
    combinations(
        case,
        LAYOUTS,
        {**LINKS, "narrow aux": {"aux": "weighted", "aux_inputs": 2}},
        {"": {}, "merged": {"merge": True}},
        {name: MODES[name] for name in ("float", "symmetric", "asymmetric")},
        form="bidirectional",
        extra_backward_units=1,
    )
)
test_on_the_device = stepping_test(
    {
        "hybrid step": case(**HYBRID["symmetric"]),
        "bidirectional": case(form="bidirectional", aux="backward input", activation="RELU"),
    },
    on_device=True,
)
test_errors = error_test(
    {
        "input weights tensor (input 1) must have the shape [5, 6]": Rnn(replace={1: ones(5, 4)}),
        "recurrent weights tensor (input 2) must have the shape [5, 5]": Rnn(replace={2: ones(5, 4)}),
        "recurrent weights tensor (input 2) must be INT8": Rnn(weights="int8", replace={2: ones(5, 5)}),
        "bias tensor (input 3) is missing": Rnn(replace={3: None}),
        "hidden state tensor (input 4) must be a variable": Rnn(form="sequence", replace={4: ones(2, 5)}),
        "backward hidden state tensor (input 8) is missing": Rnn(form="bidirectional", replace={8: None}),
        "backward auxiliary weights tensor (input 11) is missing, though": Rnn(
            form="bidirectional", aux="weighted", replace={11: None}
        ),
    }
)
