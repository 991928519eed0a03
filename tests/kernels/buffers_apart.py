"""A pytest plugin that gives each value a buffer of its own, so that Oclgrind sees overruns."""

from functools import partial

from tflgpu_core.targets.opencl import sharing

sharing.Residents = partial(sharing.Residents, share_memory=False)
