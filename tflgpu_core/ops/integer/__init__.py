"""Exact lowerings of 8-bit ops: XNNPACK's arithmetic on x86-64, or the builtin kernel's where it refuses."""
