"""The options table of a builtin op, from keywords."""

from typing import Any

from ai_edge_litert import schema_py_generated as schema

# The options table of an op is its name in camel case, but for these.
_OPTIONS = {
    name: table
    for table, names in {
        "Pool2D": "AVERAGE_POOL_2D MAX_POOL_2D L2_POOL_2D",
        "Reducer": "MEAN SUM REDUCE_MAX REDUCE_MIN REDUCE_PROD REDUCE_ANY REDUCE_ALL",
        "MaximumMinimum": "MAXIMUM MINIMUM",
        "L2Norm": "L2_NORMALIZATION",
        "Conv3D": "CONV_3D_TRANSPOSE",
        "SequenceRNN": "UNIDIRECTIONAL_SEQUENCE_RNN",
    }.items()
    for name in names.split()
}
_UNIONS = {
    table.lower(): (field, table, code)
    for field, union in (
        ("builtinOptions", schema.BuiltinOptions),
        ("builtinOptions2", schema.BuiltinOptions2),
    )
    for table, code in vars(union).items()
}
# The enum that a string means, by the end of the option's name.
_ENUMS = {
    "padding": schema.Padding,
    "activation_function": schema.ActivationFunctionType,
    "mode": schema.MirrorPadMode,
    "weights_format": schema.FullyConnectedOptionsWeightsFormat,
    "kernel_type": schema.LSTMKernelType,
    "reduce_function": schema.ReduceWindowFunction,
    "combiner": schema.CombinerType,
    "algorithm": schema.RngAlgorithm,
    "type": schema.TensorType,
}
_ONE_BY_DEFAULT = ("strideW", "strideH", "strideD", "depthMultiplier")


def option_fields(op: str, values: dict[str, Any]) -> dict[str, Any]:
    """The fields of a `schema.OperatorT` that hold these options."""
    union = _UNIONS.get(f"{_OPTIONS.get(op, op.replace('_', ''))}Options".lower())
    if union is None:
        assert not values, f"{op} has no options"
        return {}
    field, table, code = union
    options = getattr(schema, f"{table}T")()
    attributes = {attribute.lower(): attribute for attribute in vars(options)}
    for attribute in set(_ONE_BY_DEFAULT) & set(vars(options)):
        setattr(options, attribute, 1)
    for key, value in values.items():
        attribute = attributes.get(key.replace("_", "").lower(), "")
        assert attribute, f"{table} has no {key}; it has {', '.join(vars(options))}"
        enum = next((enum for ending, enum in _ENUMS.items() if key.endswith(ending)), None)
        setattr(
            options, attribute, getattr(enum, value.upper()) if enum and isinstance(value, str) else value
        )
    return {field: options, f"{field}Type": code}
