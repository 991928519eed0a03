"""A forked child has none of the driver's threads, so it would wait for ever for its first launch."""

from __future__ import annotations

import os

from tflgpu_core.errors import UsageError


class _Driver:
    def __init__(self) -> None:
        self._is_started = self._is_inherited = False
        os.register_at_fork(after_in_child=self._inherit)

    def _inherit(self) -> None:
        self._is_inherited = self._is_started

    def claim(self) -> None:
        """Call this before each use of a device."""
        if self._is_inherited:
            raise UsageError(
                "OpenCL does not work in a process that was forked after a model was compiled; "
                'start it with multiprocessing\'s "spawn" or "forkserver" method'
            )
        self._is_started = True


claim_driver = _Driver().claim
