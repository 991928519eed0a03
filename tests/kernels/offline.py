"""Compiles kernels with the compilers of GPUs that are not here, and reads their registers and spills.

`make compilers` installs them. As a script it lists the kernels that take the most registers:

    python tests/kernels/offline.py [--gpu NAME] MODEL...
"""

import argparse
import os
import re
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from tflgpu_core.options import PRECISIONS
from tflgpu_core.planning.plan import make_plan
from tflgpu_core.planning.transform import transform
from tflgpu_core.targets.opencl.codegen.generate import generate
from tflgpu_core.targets.opencl.precision import ops_in_float
from tflgpu_core.tflite.reader import read_model
from tflgpu_kernels.schedules.families import FAMILIES
from tflgpu_kernels.schedules.kernel import DeviceTraits
from tflgpu_kernels.schedules.render import link

# Intel's package is unpacked here and not installed, since it would register a driver with no device.
FOLDER = Path(sys.prefix, "compilers")
_OCLOC = FOLDER / "usr/bin/ocloc"
_CLANG = "clang-15"
_AMD_LIBRARIES = Path("/usr/lib/x86_64-linux-gnu/amdgcn/bitcode")
_LIBCLC = Path("/usr/lib/clc/nvptx64--nvidiacl.bc")
_EXACT = "-cl-fp32-correctly-rounded-divide-sqrt"


class Usage(NamedTuple):
    registers: int  # 0 on Intel, whose compiler picks the SIMD width to suit them.
    spilled: int  # Bytes of private memory that are not in registers.


def _run(*command, **options):
    result = subprocess.run(list(map(str, command)), capture_output=True, text=True, timeout=900, **options)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout + result.stderr


def _clang(path, *arguments):
    return _run(_CLANG, "-cl-std=CL1.2", "-O3", "-w", "-S", *arguments, path, "-o", "-")


def for_amd(path, chip):
    libraries = f"--rocm-device-lib-path={_AMD_LIBRARIES}"
    text = _clang(path, "--target=amdgcn-amd-amdhsa", f"-mcpu={chip}", libraries, _EXACT)
    found = re.findall(r"\.amdhsa_kernel (\w+)\n.*?; NumVgprs: (\d+)\n.*?; ScratchSize: (\d+)", text, re.S)
    return {name: Usage(int(registers), int(spilled)) for name, registers, spilled in found}


def for_nvidia(path, chip):
    """The driver's own library is closed, so libclc stands in for it. That has no global offset."""
    library = "-Xclang", "-mlink-builtin-bitcode", "-Xclang", _LIBCLC, "-Dget_global_offset=get_num_groups"
    assembly = path.with_suffix(".ptx")
    assembly.write_text(_clang(path, "--target=nvptx64-nvidia-nvcl", f"-march={chip}", *library))
    text = _run("ptxas", "-v", f"-arch={chip}", assembly, "-o", path.with_suffix(".cubin"))
    found = re.findall(r"entry function '(\w+)'.*?(\d+) bytes stack frame.*?Used (\d+) registers", text, re.S)
    return {name: Usage(int(registers), int(spilled)) for name, spilled, registers in found}


def ocloc(*arguments, folder):
    environment = os.environ | {"LD_LIBRARY_PATH": str(FOLDER / "usr/lib/x86_64-linux-gnu")}
    return _run(_OCLOC, *arguments, cwd=folder, env=environment)


def for_intel(path, chip):
    text = ocloc("compile", "-file", path, "-device", chip, "-options", _EXACT, folder=path.parent)
    spills = dict(
        re.findall(r"kernel (\w+) +compiled SIMD\d+ allocated \d+ regs and spilled around (\d+)", text)
    )
    names = re.findall(r"^ENTRY\(.*\nvoid (\w+)", path.read_text(), re.M)
    return {name: Usage(0, 32 * int(spills.get(name, 0))) for name in names}


@dataclass(frozen=True)
class Gpu:
    compiler: Callable
    chip: str
    traits: DeviceTraits
    needs: tuple

    @property
    def missing(self):
        return [str(each) for each in self.needs if not (shutil.which(each) or Path(each).exists())]

    def compile(self, kernels):
        """The usage of each distinct kernel."""
        source, names = link(kernels, self.traits)
        with tempfile.TemporaryDirectory() as folder:
            (path := Path(folder, "kernels.cl")).write_text(source)
            usages = self.compiler(path, self.chip)
        return {name: (kernel, usages[name]) for name, kernel in zip(names, kernels, strict=True)}


def _traits(family, units, local_memory, **more):
    return DeviceTraits("gpu", False, units, 1, 256, local_memory, family=FAMILIES[family], **more)


_AMD = _traits("amd", 60, 65536, half_arithmetic=True, byte_dot="amd")
_INTEL = _traits("intel", 96, 65536, half_arithmetic=True)
GPUS = {
    "Radeon VII": Gpu(for_amd, "gfx906", _AMD, (_CLANG, _AMD_LIBRARIES)),
    "Iris Xe": Gpu(for_intel, "tgllp", _INTEL, (_OCLOC,)),
    "A100": Gpu(
        for_nvidia, "sm_80", _traits("nvidia", 108, 49152, byte_dot="nvidia"), (_CLANG, _LIBCLC, "ptxas")
    ),
}


def kernels_of(path, traits):
    """In both precisions."""
    plan = make_plan(read_model(path))
    return [
        call.kernel
        for graph in transform(plan).graphs
        for precision in PRECISIONS
        for call in generate(graph, traits, precision, ops_in_float(plan)).calls
    ]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--gpu", choices=GPUS, action="append")
    parser.add_argument("models", nargs="+", type=Path)
    arguments = parser.parse_args()
    for name in arguments.gpu or GPUS:
        gpu = GPUS[name]
        built = gpu.compile([kernel for path in arguments.models for kernel in kernels_of(path, gpu.traits)])
        print(f"{name}: {len(built)} kernels, {sum(usage.spilled > 0 for _, usage in built.values())} spill")
        worst = {
            kernel.kind: usage for kernel, usage in sorted(built.values(), key=lambda each: each[1][::-1])
        }
        for kind, usage in sorted(worst.items()):
            print(f"  {kind:14} {usage.registers:4} registers, {usage.spilled} bytes spilled")
