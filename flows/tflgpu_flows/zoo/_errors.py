"""The failure that costs one model its row, and no more."""

from tflgpu_core._errors import TflgpuError


class FetchError(TflgpuError):
    """The network, or a server, did not deliver. Bad content is an `InvalidModelError`."""
