# Each target sets up what it needs: a virtual environment in .venv, with this checkout installed.
PYTHON ?= python3
VENV := .venv
BIN := $(CURDIR)/$(VENV)/bin
ARGS ?=

NATIVE := CMakeLists.txt setup.py regkernels/backends/contract.py $(shell find csrc -type f)
FORMATTED := $(shell find csrc tests bench -name '*.h' -o -name '*.c' -o -name '*.cpp' -o -name '*.cu' -o -name '*.cuh')
PYTEST := $(BIN)/python -m pytest -q -n auto --maxprocesses 8 --dist loadgroup
CONFIGURE := $(BIN)/cmake -G Ninja --log-level=WARNING -DCMAKE_MAKE_PROGRAM=$(BIN)/ninja \
	-DPython_EXECUTABLE=$(BIN)/python -Dpybind11_DIR=$$($(BIN)/python -m pybind11 --cmakedir) \
	-DRK_HOST_CUDA=ON -DRK_CUDA=$$(ls regkernels | grep -c '^_cuda\.')
# Runs pytest, and then Triton's front end on the kernel variants that the tests launched.
PYTEST_AND_VARIANTS = $(PYTEST) --triton-variants=build/variants $(1) \
	&& $(BIN)/python -m tests.support.triton_variants build/variants $(2)
OLDEST := torch==2.11.0 torchvision==0.26.0 triton==3.6.0

.PHONY: demo test lint format pytest oldest sanitize test-slow bench launches edge-cases corners steps gpu-steps fusion study pipelines recipes host-time step-traffic targets docs gpu-check clean
.NOTPARALLEL:

demo: $(VENV)/installed
	$(BIN)/python -m examples.demo $(ARGS)

test: lint pytest oldest sanitize

lint: $(VENV)/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/clang-format --dry-run --Werror $(FORMATTED)

format: $(VENV)/installed
	$(BIN)/ruff check --fix-only .
	$(BIN)/ruff format .
	$(BIN)/clang-format -i $(FORMATTED)

pytest: build/host/built
	rm -rf build/variants
	$(call PYTEST_AND_VARIANTS,$(ARGS))

# The older Triton front end also compiles the variants recorded by the last `make pytest`.
oldest: build/host/built build/oldest/installed
	export PYTHONPATH=$(CURDIR)/build/oldest; \
	$(call PYTEST_AND_VARIANTS,-m "oldest_torch and not slow" $(ARGS))

# libstdc++ is preloaded too, or ASan cannot intercept C++ exceptions.
sanitize: build/sanitize/built
	LD_PRELOAD="$$(c++ -print-file-name=libasan.so) $$(c++ -print-file-name=libstdc++.so)" \
	ASAN_OPTIONS=detect_leaks=0:protect_shadow_gap=0 $(PYTEST) -m "native and not slow" \
		$(or $(ARGS),--every-native-kernel)

test-slow: build/host/built
	$(call PYTEST_AND_VARIANTS,-m slow -n 0 $(ARGS),--all)

launches: $(VENV)/installed
	$(BIN)/python -m bench.launches

bench: $(VENV)/installed
	-$(BIN)/python -m bench.launches
	$(BIN)/python -m bench $(ARGS)

edge-cases steps gpu-steps fusion study pipelines recipes host-time step-traffic: $(VENV)/installed
	$(BIN)/python -m bench.$(subst -,_,$@) $(ARGS)

corners: edge-cases

# Without ARGS, `make steps` also measures the compiled blocks.
steps: $(if $(ARGS),,fusion)

targets: $(VENV)/installed
	$(BIN)/python -m pytest bench/targets.py -vs --benchmark-columns=median,iqr,rounds $(ARGS)

docs: $(VENV)/installed
	$(BIN)/python -m docs.api
	$(BIN)/python -m bench.report
	$(BIN)/python -m examples.gallery

# Uses the packages already installed, and no network.
gpu-check:
	$(PYTHON) -m tests.gpu_check $(ARGS)

clean:
	rm -rf build dist *.egg-info regkernels/*.so $(VENV)/installed

$(VENV)/installed: pyproject.toml $(NATIVE)
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install -q -e '.[test]'
	touch $@

# Installed with --no-deps: it uses the dependencies in .venv, including NVIDIA's libraries.
build/oldest/installed: Makefile | $(VENV)/installed
	rm -rf $(@D)
	$(BIN)/pip install -q --no-deps --no-compile --target $(@D) $(OLDEST)
	ln -s $(CURDIR)/$(VENV)/lib/python*/site-packages/nvidia $(@D)/nvidia
	touch $@

build/host/built: OPTIONS := -DRK_SANITIZE=OFF
build/sanitize/built: OPTIONS := -DRK_SANITIZE=ON
build/%/built: $(VENV)/installed $(wildcard tests/host_cuda/*)
	$(CONFIGURE) $(OPTIONS) -DCMAKE_LIBRARY_OUTPUT_DIRECTORY=$(CURDIR)/$(@D) -B $(@D)
	$(BIN)/cmake --build $(@D) --target test_modules --parallel $$(getconf _NPROCESSORS_ONLN)
	touch $@
