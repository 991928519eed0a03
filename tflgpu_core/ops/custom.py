"""Custom ops that users define, by a call or by an entry point."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

from tflgpu_core.errors import InvalidModelError, UsageError
from tflgpu_core.graph.builder import Unsupported
from tflgpu_core.graph.expr import Expr
from tflgpu_core.ops._custom_arrays import ArrayFunctions, OpaqueArray
from tflgpu_core.ops.op import Op
from tflgpu_core.ops.registry import DEFINITIONS, lowers

ENTRY_POINT_GROUP = "tflgpu.custom_ops"
CustomFunction = Callable[[list[Any], bytes, Any], Any]

# A user's definition takes the place of any built-in one but these.
_RESERVED = ("Convolution2DTransposeBias", "MaxPoolingWithArgmax2D", "MaxUnpooling2D", "Resampler")


def register_custom_op(name: str, function: CustomFunction) -> None:
    """Lets the custom op of this name run on the device, in models compiled from now on.

    `function(inputs, options, xp)` describes the op and returns its output, or a list of them. `inputs` are
    arrays with a shape, a dtype and Python's operators, `options` is the op's raw bytes, and `xp` holds some
    of NumPy's functions. It may be called more than once. To leave an op to the CPU, it raises
    NotImplementedError.
    """
    if not isinstance(name, str) or not name or not callable(function):
        raise UsageError(f"a custom op needs a name and a function, not {name!r} and {function!r}")
    if name in _RESERVED:
        raise UsageError(f"the custom op {name} is built in, and cannot be replaced")
    lowers(name, custom=True)(functools.partial(_lower, function))


def load_installed(names: set[str]) -> None:
    """Registers those of these custom ops that an installed package defines. No other package is imported."""
    missing = {name for name in names.difference(_RESERVED) if not _is_registered(name)}
    if not missing:
        return
    from importlib.metadata import entry_points  # Slow to import, and few models need it.

    for entry in entry_points(group=ENTRY_POINT_GROUP):
        if entry.name in missing:
            try:
                function = entry.load()
            except Exception as error:
                raise UsageError(
                    f"cannot load the custom op {entry.name} from {entry.value}: {error!r}"
                ) from error
            register_custom_op(entry.name, function)


def any_defined_by_user(names: set[str]) -> bool:
    load_installed(names)
    return any(map(_is_registered, names))


def _is_registered(name: str) -> bool:
    definition = DEFINITIONS.get((True, name))
    return definition is not None and isinstance(definition.lowering, functools.partial)


def _lower(function: CustomFunction, op: Op) -> list[Expr]:
    xp = ArrayFunctions(op.builder)
    inputs = [
        OpaqueArray(op.input(position), xp) if op.has(position) else None
        for position in range(len(op.operator.inputs))
    ]
    try:
        returned = function(inputs, bytes(op.operator.custom_options), xp)
        return [
            xp._unwrap(result) for result in (returned if isinstance(returned, list | tuple) else [returned])
        ]
    except NotImplementedError as error:
        raise Unsupported(str(error) or "the function registered for it declined") from error
    except (Unsupported, InvalidModelError):
        raise
    except Exception as error:
        raise UsageError(f"{op.operator}: the function registered for it raised {error!r}") from error
