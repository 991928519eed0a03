"""What Oclgrind watches:  oclgrind --data-races python watched.py CASE TARGET

It prints the names of the templates that the case filled in.
"""

import re
import sys
from unittest import mock

import numpy as np
import pyopencl as cl
import sampler

from tflgpu_core.graph.builder import Builder
from tflgpu_core.targets.opencl.codegen.generate import generate
from tflgpu_core.targets.opencl.runtime import program as program_module
from tflgpu_core.targets.opencl.runtime.direct import DirectLauncher
from tflgpu_core.targets.opencl.runtime.dispatcher import Dispatcher
from tflgpu_core.targets.opencl.runtime.residents import Residents
from tflgpu_core.targets.opencl.tuning.trial import Trial
from tflgpu_kernels.primitives.formula import FLOAT32
from tflgpu_kernels.schedules import dispatch as dispatch_module
from tflgpu_kernels.schedules.render import TEMPLATES


def defaults(device, target):
    sampler.check(device, target)


def integers(device, target):
    sampler.check(device, target, sample=sampler.integer_graph(), is_cpu=True, has_pair_dot=True)


def integers_by_quads(device, target):
    sampler.check(
        device, target, sample=sampler.integer_graph(), is_cpu=True, byte_dot="avx512_vnni", has_avx512=True
    )


def half_storage(device, target):
    sampler.check(device, target, "fp16")


def half_arithmetic(device, target):
    """Oclgrind cannot compute in half. Shorts have the same addresses, but their results mean nothing."""
    casts = "".join(
        f"#define vload{a}_half{n}(i, p) vload{a}_half{n}(i, (__global const half *)(p))\n"
        f"#define vstore{a}_half{n}(v, i, p) vstore{a}_half{n}(v, i, (__global half *)(p))\n"
        for a in ("", "a")
        for n in ("", 2, 4)
    )
    graph, inputs = sampler.sample_graph(inner=True)
    with _edited(lambda source: casts + re.sub(r"\bhalf(\d*)\b", r"short\1", source)):
        described = sampler.describe(device, target, half_arithmetic=True)
        program = program_module.Program(
            [graph], device, described, "fp16", Residents(device, described, False)
        )
    assert program.arithmetic == "fp16"
    program.executors[0].run(inputs)


def candidates(device, target):
    """Every other kernel that the tuner may try, each checked against the default as the tuner checks it."""
    problems = []
    with sampler.chaining_small_tensors():
        generate(
            sampler.sample_graph()[0],
            sampler.describe(device, target),
            "fp32",
            choose=lambda problem: problems.append(problem) or problem.kernel(),
        )
    tunable = [each for each in problems if each.kernel().choices > 1 and not each.traits.staged]
    assert tunable
    for problem in tunable:
        trial, choices = Trial(problem, device), range(problem.kernel().choices)
        trial._build(choices)
        expected = trial._run(0)
        for choice in choices[1:]:
            assert trial._is_correct(choice, expected), (problem.primitive, choice)


def dispatched(device, target):
    """One launch, as on PoCL. Oclgrind does not know that the board orders the phases, so races are off."""
    with mock.patch.object(dispatch_module, "BUFFERS", 256):  # A buffer for each value.
        assert "void dispatch(" in sampler.check(device, target, dispatched=True)


def dispatched_by_phase(device, target):
    """A launch for each command, so that any race which Oclgrind finds is within a phase or on the board."""
    prepare = Dispatcher.prepare

    def one_by_one(self, work):
        launches = [prepare(self, [each]) for each in work]
        return lambda queue: [(launch(queue), queue.finish()) for launch in launches]

    with mock.patch.object(Dispatcher, "prepare", one_by_one):
        dispatched(device, target)


def overrun(device, target):
    """A planted fault: the dispatcher's stores land one element late."""
    with _edited(lambda source: source.replace("out += out_at;", "out += out_at + 1;")):
        _negate(device, target)


def race(device, target):
    """A planted fault: the dispatcher's workers all leave a mark in one place."""
    with _edited(lambda source: source.replace("if (me == 0) clock[0] = CYCLES();", "clock[0] = me;")):
        _negate(device, target)


def _negate(device, target):
    b = Builder()
    x = b.input((20_003,), FLOAT32)
    described = sampler.describe(device, target, dispatched=True)
    program = program_module.Program(
        [b.graph([x], [b.compute(-x)])], device, described, "fp32", Residents(device, described, False)
    )
    program.executors[0].run([np.ones(x.shape, FLOAT32)])


def _edited(edit):
    built = program_module.built
    return mock.patch.object(
        program_module, "built", lambda context, source, **options: built(context, edit(source), **options)
    )


if __name__ == "__main__":
    DirectLauncher.warm_up = lambda *_: None  # It would run everything a second time.
    globals()[sys.argv[1]](cl.get_platforms()[0].get_devices()[0], sys.argv[2])
    print(*(name for _, name in TEMPLATES.cache))
