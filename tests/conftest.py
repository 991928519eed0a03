"""Fixtures for every test. TFLGPU_TEST_DEVICE picks the OpenCL device, as `--device` does."""

import gc
import os

import numpy as np
import pytest

from models import ModelBuilder
from tflgpu_core.targets.litert_gpu.adapter import software_folder
from tflgpu_core.targets.opencl.runtime.devices import choose_device

# Tests move the cache folder, but share the adapter that is installed in the real one.
os.environ["TFLGPU_ADAPTER_DIR"] = str(software_folder())
# Tests patch the compiler, which no key can know of. The tests of this cache switch it on again.
os.environ["TFLGPU_MODEL_CACHE_MIB"] = "0"


def pytest_collection_modifyitems(items):
    """Files of a few long tests go first and the op tables last, so that no core idles at the end."""
    first = ["tests", "flows", "kernels", "conversion", "core"]
    rank = {name: place - len(first) for place, name in enumerate(first)}
    items.sort(key=lambda item: rank.get(item.path.parent.name, 0))


def pytest_collection_finish():
    gc.freeze()  # Or every full collection would walk the 20,000 cases.


@pytest.hookimpl(tryfirst=True)
def pytest_pyfunc_call():
    """The launcher of workers starts afresh whenever the environment changes."""
    os.environ["PYTEST_CURRENT_TEST"] = ""


@pytest.fixture(scope="session")
def device():
    return choose_device(os.environ.get("TFLGPU_TEST_DEVICE"))


@pytest.fixture(scope="session", params=["cpu", "gpu"])
def schedule(request):
    """Either schedule runs on any device."""
    return request.param


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.fixture
def m():
    """An empty model to build on."""
    return ModelBuilder()


@pytest.fixture(scope="session")
def small_model():
    """The bytes of a convolution, a residual add and a mean: float32[1,8,8,3] to float32[1,3]."""
    m = ModelBuilder()
    x = m.input((1, 8, 8, 3), name="image")
    y = m.op(
        "CONV_2D", x, m.random((3, 3, 3, 3)), m.random((3,)), shape=x.shape, fused_activation_function="RELU"
    )
    return m.build(m.op("MEAN", m.op("ADD", x, y, shape=x.shape), [1, 2], shape=(1, 3)))
