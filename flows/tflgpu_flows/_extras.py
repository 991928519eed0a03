"""The optional parts of the installation."""

from importlib.util import find_spec

from tflgpu_core._errors import UsageError


def require_extra(extra: str, module: str, purpose: str) -> None:
    if find_spec(module) is None:
        raise UsageError(f"{purpose} needs {module}: pip install 'tflgpu[{extra}]'")
