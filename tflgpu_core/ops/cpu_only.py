"""The builtin ops that have no lowering. A sentence here is both an op's reason and its line in the docs."""

from __future__ import annotations

from tflgpu_core.tflite.foreign import advice_on
from tflgpu_core.tflite.model import Operator

NOT_IN_LITERT = "there is no kernel for it, here or in LiteRT's interpreter"
_STABLEHLO = (
    "ABS BROADCAST_IN_DIM CBRT CLAMP COMPARE CONCATENATE CONVERT CONVOLUTION COSINE CUSTOM_CALL DIVIDE "
    "DOT_GENERAL DYNAMIC_SLICE DYNAMIC_UPDATE_SLICE EXPONENTIAL FLOOR IOTA LOG LOGISTIC NEGATE OR POWER "
    "REDUCE REMAINDER RESHAPE RSQRT SELECT SLICE SORT SUBTRACT TANH TRANSPOSE WHILE"
)
CPU_ONLY: dict[str, list[str]] = {
    "the shape of its result depends on the values of its input": ["UNIQUE", "WHERE"],
    "it splits strings, which the device does not hold": ["SKIP_GRAM"],
    "its table has strings as its keys or its values, and the device holds no strings": [
        "HASHTABLE",
        "HASHTABLE_FIND",
        "HASHTABLE_IMPORT",
        "HASHTABLE_SIZE",
    ],
    "it adds up FarmHash fingerprints in float64, which the device does not compute in": ["LSH_PROJECTION"],
    "it draws from a generator that LiteRT keeps between runs, and seeds at random if the file does not": [
        "MULTINOMIAL",
        "RANDOM_STANDARD_NORMAL",
        "RANDOM_UNIFORM",
    ],
    NOT_IN_LITERT: [
        "CALL",
        "CONCAT_EMBEDDINGS",
        "DELEGATE",
        *(f"STABLEHLO_{name}" for name in _STABLEHLO.split()),
    ],
}
_REASONS = {name: reason for reason, names in CPU_ONLY.items() for name in names}


def why_not_lowered(operator: Operator) -> str:
    name, is_custom = operator.name, operator.is_custom
    if name in _REASONS and not is_custom:
        return _REASONS[name]
    return f"there is no kernel for the {'custom ' * is_custom}op {name}{advice_on([name])}"
