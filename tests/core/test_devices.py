import os
import pickle
import shutil
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pyopencl
import pytest

from tflgpu_core import compile_model
from tflgpu_core.errors import DeviceError
from tflgpu_core.targets.opencl.runtime import devices as devices_module
from tflgpu_core.targets.opencl.runtime.devices import list_devices, open_device, probe

find_afresh = devices_module.find_device.__wrapped__


def choose_afresh(wanted):
    return find_afresh(wanted).device


@pytest.fixture
def driver(tmp_path, monkeypatch):
    """Makes the child misbehave as a driver would, just before it builds its kernel."""

    def install(misdeed):
        (tmp_path / "sitecustomize.py").write_text(
            "import os, sys, time\n"
            "from tflgpu_core.targets.opencl.runtime import _probe\n"
            "sound = _probe.kernel_fault\n"
            f"_probe.kernel_fault = lambda *given: ({misdeed}, sound(*given))[1]\n"
        )
        monkeypatch.setenv("PYTHONPATH", str(tmp_path))

    return install


def test_devices_are_numbered_with_gpus_first(device):
    devices = list_devices()
    assert devices[device.index] == device == pickle.loads(pickle.dumps(device))
    assert [item.index for item in devices] == list(range(len(devices)))
    assert devices == sorted(devices, key=lambda item: item.kind != "gpu")
    assert (
        device.compute_units > 0
        and 0 < device.max_allocation_bytes < 2**31
        and device.version.startswith("OpenCL")
    )


def test_a_device_is_chosen_by_index_kind_or_name(device):
    assert choose_afresh(str(device.index)) == device
    assert choose_afresh(device.name[1:-1].swapcase()).name == device.name
    assert devices_module._matches(device, device.kind) and devices_module._matches(device, device.index)
    assert not devices_module._matches(replace(device, kind="cpu", name="no gpu here"), "gpu")


@pytest.mark.parametrize("wanted", [99, -1, "abacus"])
def test_an_unknown_device_is_answered_with_the_list(device, wanted):
    with pytest.raises(DeviceError, match="no OpenCL device matches") as caught:
        choose_afresh(wanted)
    assert device.name in str(caught.value)


def test_no_driver_is_answered_with_the_command_to_install_one(tmp_path, monkeypatch):
    monkeypatch.setenv("OCL_ICD_VENDORS", str(tmp_path / "missing"))
    monkeypatch.delenv("OCL_ICD_FILENAMES", raising=False)
    assert list_devices() == []
    with pytest.raises(DeviceError, match="apt-get install pocl-opencl-icd"):
        choose_afresh(None)


def test_a_crashing_driver_costs_only_the_child(device, driver):
    driver("os.kill(os.getpid(), 11)")
    with pytest.raises(
        DeviceError, match=r"no OpenCL device works .*SIGSEGV \(Segmentation.*pocl-opencl-icd"
    ):
        choose_afresh(device.index)


def test_a_hanging_driver_meets_the_deadline(device, driver, monkeypatch):
    driver("time.sleep(60)")
    monkeypatch.setattr(devices_module, "DEADLINE_SECONDS", 0.3)
    assert probe(device) == "no answer within 0.3 s, so the process was killed"


def test_a_driver_that_exits_is_quoted(device, driver):
    driver("sys.exit('ld: not found')")
    assert probe(device) == "the process exited with code 1; its last output: ld: not found"


def test_a_chatty_driver_does_no_harm(device, driver):
    driver("print('warning: {', end='')")
    assert probe(device) is None


def test_a_broken_compiler_is_a_fault(device, monkeypatch):
    monkeypatch.setenv("PYOPENCL_BUILD_OPTIONS", "-Dprobe=0")
    assert "BUILD_PROGRAM_FAILURE" in probe(device)


def test_a_device_is_opened_by_name_where_the_numbering_differs(device):
    assert open_device(replace(device, index=99)).name.strip() == device.name
    with pytest.raises(DeviceError, match="not available"):
        open_device(replace(device, name="abacus"))


def test_a_broken_gpu_is_passed_over_with_a_warning(device, small_model, monkeypatch):
    gpu = replace(device, index=99, kind="gpu", name="Broken 3000")
    monkeypatch.setattr(devices_module, "list_devices", lambda: [gpu, device])
    monkeypatch.setattr(devices_module, "find_device", find_afresh)
    with pytest.warns(RuntimeWarning) as caught:
        compile_model(small_model, keep_on_cpu=range(3))
    assert f"using {device} in place of {gpu}: it is no longer listed" in [
        str(each.message) for each in caught
    ]


NO_PLATFORM = """
static int platforms(unsigned room, void **found, unsigned *count) { if (count) *count = 0; return -1001; }
void *clGetExtensionFunctionAddress(const char *name) { return platforms; }
"""
CRASH = "void *clGetExtensionFunctionAddress(const char *name) { return *(void *volatile *)0; }"


def compile_library(source, library):
    if not shutil.which("cc"):
        pytest.skip("there is no C compiler")
    subprocess.run(["cc", "-shared", "-fPIC", "-xc", "-", "-o", library], input=source, text=True, check=True)


@pytest.fixture
def install(tmp_path, monkeypatch):
    """Registers a driver that is compiled from C, or whose library is missing."""
    monkeypatch.setenv("OCL_ICD_VENDORS", str(tmp_path))

    def install(name, source=None):
        library = tmp_path / f"lib{name}.so"
        (tmp_path / f"{name}.icd").write_text(f"{library}\n")
        if source:
            compile_library(source, library)

    return install


def test_a_driver_that_offers_no_device_is_named_with_the_cause(install, tmp_path):
    install("absent")
    install("idle", NO_PLATFORM)
    for bundled in Path(pyopencl.__file__).parent.glob(".libs/libpocl-*.so"):
        (tmp_path / "sound.icd").write_text(str(bundled))
    absent, idle = devices_module.broken_drivers()
    assert "absent.icd" in absent and "does not load" in absent and "No such file" in absent
    assert "idle.icd" in idle and "finds no platform (OpenCL status -1001)" in idle
    with pytest.raises(DeviceError, match=r"libabsent\.so.*libidle\.so"):
        choose_afresh("gpu")


def test_an_empty_icd_file_is_named(install, tmp_path):
    (tmp_path / "empty.icd").touch()
    assert devices_module.broken_drivers()[0].endswith("empty.icd): it names no library")


def test_a_driver_that_crashes_the_loader_is_named(install):
    install("fatal", CRASH)
    with pytest.raises(DeviceError, match=r"cannot list.*libfatal\.so.*SIGSEGV"):
        list_devices()


@pytest.mark.parametrize(
    "command", ["devices", *(pytest.param(name, marks=pytest.mark.slow) for name in ("bench", "diagnose"))]
)
def test_commands_say_which_driver_they_passed_over(install, tmp_path, command):
    install("absent")
    if not list_devices():
        pytest.skip("this machine's only device is registered in the folder that the test replaces")
    (model := tmp_path / "empty.tflite").touch()
    arguments = [sys.executable, "-c", "from tflgpu_flows.cli.main import main; main()", command]
    result = subprocess.run(arguments + [model] * (command != "devices"), capture_output=True, text=True)
    assert "libabsent.so" in result.stdout + result.stderr


# A driver with one GPU, which answers what a listing asks.
ONE_GPU = r"""
#include <string.h>
static void *table[256];
static struct { void **table; } platform = {table}, device = {table};
static int answer(const void *value, size_t size, void *into, size_t *needed) {
    if (into) memcpy(into, value, size);
    if (needed) *needed = size;
    return 0;
}
static int one(void *found, void **into, unsigned *count) {
    if (into) *into = found;
    if (count) *count = 1;
    return 0;
}
int clGetPlatformInfo(void *self, unsigned what, size_t room, void *into, size_t *needed) {
    const char *text = what == 0x904 ? "cl_khr_icd" : what == 0x901 ? "OpenCL 1.2 " : "Abacus";
    return answer(text, strlen(text) + 1, into, needed);
}
static int devices(void *self, unsigned long type, unsigned room, void **into, unsigned *count) {
    return type & 4 ? one(&device, into, count) : -1;
}
static int device_info(void *self, unsigned what, size_t room, void *into, size_t *needed) {
    unsigned long number = what == 0x1000 ? 4 : what == 0x1031 ? (unsigned long)&platform : 1 << 20;
    if (what >= 0x102B && what <= 0x1030) return answer("Abacus", 7, into, needed);
    return answer(&number, what == 0x1002 ? 4 : 8, into, needed);
}
static int platforms(unsigned room, void **into, unsigned *count) {
    table[1] = clGetPlatformInfo, table[2] = devices, table[3] = device_info;
    return one(&platform, into, count);
}
void *clGetExtensionFunctionAddress(const char *name) {
    if (!strcmp(name, "clGetPlatformInfo")) return clGetPlatformInfo;
    return strcmp(name, "clIcdGetPlatformIDsKHR") ? 0 : platforms;
}
"""
NVIDIA = "libnvidia-opencl.so.1"


@pytest.fixture
def unregistered(tmp_path, monkeypatch):
    """Compiles a driver under a vendor's name, where only the dynamic linker finds it."""
    for variable in ("OCL_ICD_VENDORS", "OCL_ICD_FILENAMES", "OPENCL_VENDOR_PATH"):
        monkeypatch.delenv(variable, raising=False)
    monkeypatch.setenv("LD_LIBRARY_PATH", str(tmp_path), prepend=os.pathsep)

    def unregistered(source):
        compile_library(source, tmp_path / NVIDIA)
        return tmp_path / NVIDIA

    return unregistered


def names(devices):
    return [device.name for device in devices]


def test_a_vendor_s_library_needs_no_icd_file(unregistered):
    before = [device.name for device in list_devices() if "NVIDIA" not in device.vendor]
    library = unregistered(ONE_GPU)
    (library.parent / "libamdocl64.so").symlink_to(library)
    devices = list_devices()
    assert sorted(names(devices)) == sorted(["Abacus", *before])
    found = devices[names(devices).index("Abacus")]
    assert found.kind == "gpu"
    opening = (
        "import os, pickle, sys; from tflgpu_core.targets.opencl.runtime.devices import open_device\n"
        "print(open_device(pickle.load(sys.stdin.buffer)).name, os.environ.get('OCL_ICD_FILENAMES'))"
    )
    said = subprocess.check_output([sys.executable, "-c", opening], input=pickle.dumps(found))
    assert said.split() == [b"Abacus", b"None"]


def test_a_user_s_choice_of_drivers_is_kept(unregistered, tmp_path, monkeypatch):
    library = unregistered(ONE_GPU)
    monkeypatch.setenv("OCL_ICD_VENDORS", str(tmp_path))
    assert "Abacus" not in names(list_devices())
    (tmp_path / "abacus.icd").write_text(NVIDIA)
    monkeypatch.setenv("OCL_ICD_FILENAMES", str(library))
    assert names(list_devices()).count("Abacus") == 1


def test_only_an_icd_file_that_leads_to_a_library_registers_it(unregistered, tmp_path, monkeypatch):
    library, search = unregistered(ONE_GPU), devices_module.unregistered_drivers
    monkeypatch.setitem(search.__globals__, "_VENDORS", str(tmp_path))
    (tmp_path / "nvidia.icd").write_text(f"{NVIDIA}\n")
    assert str(library) not in search()
    (tmp_path / "nvidia.icd").write_text(f"{tmp_path}/moved/{NVIDIA}\n")
    assert str(library) in search()


def test_a_vendor_s_library_that_crashes_is_named_and_left_out(unregistered):
    library = unregistered(CRASH)
    assert all(str(library) not in each.unregistered for each in list_devices())
    said = f"{library} (it has no ICD file): the process died of SIGSEGV"
    assert any(said in fault for fault in devices_module.broken_drivers())
