# Each target sets up what it needs. Python 3.11 or newer: `make run PYTHON=python3.12`.
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
INSTALLED := $(VENV)/.installed
TFLITE_VENV ?= $(VENV)/tflite-runtime
INTEL ?= $(abspath $(VENV))/intel-opencl
POCL ?= $(abspath $(VENV))/pocl
CONDA ?= micromamba
COMPILERS := $(VENV)/compilers
EXTRAS ?= dev,dask,s3
IN_PARALLEL := -n auto --maxprocesses 4 --dist loadfile --no-loadscope-reorder
DRIVER := apt-get update && apt-get install -y pocl-opencl-icd

.PHONY: run test test-slow test-tflite-runtime test-intel test-pocl compilers lint device adapter

# Converts one model, since proving the whole zoo takes minutes: ARGS=--convert does that.
run: device adapter
	$(BIN)/tflgpu run --out results --peer litert-gpu $(ARGS)
	$(BIN)/tflgpu convert configs/starter.toml --name synthetic_lstm --out results/converted/synthetic_lstm.tflite

test: device adapter
	$(BIN)/pytest $(IN_PARALLEL) $(ARGS)

test-slow: device adapter
	$(BIN)/pytest -m slow $(IN_PARALLEL) $(ARGS)

# That package needs Python 3.11 and NumPy 1, so it gets an environment of its own.
test-tflite-runtime:
	$(MAKE) device VENV=$(TFLITE_VENV) EXTRAS=dev,tflite-runtime
	$(TFLITE_VENV)/bin/python -c 'import tflite_runtime.interpreter'
	$(TFLITE_VENV)/bin/pytest -m '' -k tflite_runtime $(ARGS)

# Intel's CPU runtime is a second compiler, and has cl_khr_fp16. It is for x86-64 Linux only.
test-intel: $(INTEL)/icd/intel.icd
	OCL_ICD_VENDORS=$(INTEL)/icd LD_LIBRARY_PATH=$(INTEL)/lib TFLGPU_TEST_DEVICE='Intel(R) OpenCL' \
	  $(BIN)/pytest tests/kernels/test_templates.py tests/ops/test_control_flow.py $(ARGS)

$(INTEL)/icd/intel.icd: | $(INSTALLED)
	@test "$$(uname -sm)" = 'Linux x86_64' || { echo "Intel's OpenCL runtime needs x86-64 Linux." >&2; exit 2; }
	$(BIN)/python -m pip install --quiet --disable-pip-version-check --ignore-installed --prefix $(INTEL) \
	  'intel-opencl-rt==2026.2.*' 'intel-cmplr-lib-rt==2026.2.*'
	mkdir -p $(@D)
	echo $(INTEL)/lib/libintelocl.so >$@

# conda-forge's PoCL is new enough to record commands.
test-pocl: $(POCL)/etc/OpenCL/vendors/pocl.icd
	OCL_ICD_VENDORS=$(<D) TFLGPU_TEST_DEVICE=cpu- TFLGPU_TEST_RECORDING=1 \
	  $(BIN)/pytest tests/core/test_launching.py tests/ops/test_control_flow.py -k 'launching or gpu-fp32' $(ARGS)

$(POCL)/etc/OpenCL/vendors/pocl.icd: | $(INSTALLED)
	$(CONDA) create --quiet --yes --prefix $(POCL) --override-channels --channel conda-forge 'pocl-cpu=7.*'

# What tests/kernels/test_offline.py needs, on Debian 12: GPU compilers, and the starter zoo to give them.
compilers: $(COMPILERS)/ready

$(COMPILERS)/ready: | $(INSTALLED)
	if [ "$$(id -u)" = 0 ]; then as_root=; else as_root='sudo -n'; fi; \
	  $$as_root env DEBIAN_FRONTEND=noninteractive sh -c 'apt-get update -qq && apt-get install -y -qq \
	  --no-install-recommends clang-15 libclc-15 rocm-device-libs libigc1 libigdfcl1 libigdgmm12'
	mkdir -p $(@D)/starter
	cd $(@D) && apt-get download -qq intel-opencl-icd && dpkg -x *.deb . && rm *.deb
	$(BIN)/python -c 'import shutil; from tflgpu_flows.zoo.load import open_zoo; \
	  [shutil.copy(each.path, f"$(@D)/starter/{each.name}.tflite") for each in open_zoo([]).entries]'
	touch $@

# With TFLGPU_TEST_EXPORT_PYTHON=$(EXPORTER)/bin/python, the tutorial's test really exports its model.
EXPORTER ?= $(VENV)/exporter
.PHONY: exporter
exporter: $(EXPORTER)/ready

$(EXPORTER)/ready: | $(INSTALLED)
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/pip install torch==2.13.0 litert-torch==0.10.0 --quiet --disable-pip-version-check --no-compile
	touch $@

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# If no OpenCL device works, install Debian's PoCL where that needs no password.
device: $(INSTALLED)
	@$(BIN)/tflgpu devices >/dev/null 2>&1 || { \
	  if [ "$$(id -u)" = 0 ]; then as_root=; else as_root='sudo -n'; fi; \
	  if command -v apt-get >/dev/null && $$as_root true 2>/dev/null; then \
	    echo 'No OpenCL device works; installing pocl-opencl-icd.'; \
	    $$as_root env DEBIAN_FRONTEND=noninteractive sh -c '$(DRIVER)'; \
	  fi; \
	  $(BIN)/tflgpu devices || { echo "On Debian or Ubuntu, run: sudo sh -c '$(DRIVER)'" >&2; exit 2; }; }

adapter: $(INSTALLED)
	@$(BIN)/tflgpu install-adapter || echo 'Going on without the target litert-gpu.'

$(INSTALLED): pyproject.toml
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "tflgpu needs Python 3.11 or newer: set PYTHON")'
	test -x $(BIN)/pip || $(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet --disable-pip-version-check -e '.[$(EXTRAS)]'
	@# Where Python may not write bytecode, each worker would compile the source anew.
	$(BIN)/python -m compileall -q tflgpu_core flows kernels
	touch $@

.PHONY: gpu-bundle gpu-report

# The machine that the bundle is for: its Python, `uname -m`, and a glibc no newer than its own.
GPU_PYTHON ?= 3.12
GPU_MACHINE ?= x86_64
GPU_GLIBC ?= 2.28

gpu-bundle: $(INSTALLED)
	PYTHONPATH=benchmarks $(BIN)/python -m gpu_report.bundle \
	  --python $(GPU_PYTHON) --machine $(GPU_MACHINE) --glibc $(GPU_GLIBC)

# With a bundle it needs no network, and sets up no .venv.
gpu-report: $(if $(wildcard gpu-bundle),,$(INSTALLED))
	$(if $(wildcard gpu-bundle),$(PYTHON),$(BIN)/python) benchmarks/gpu_report/start.py $(ARGS)
