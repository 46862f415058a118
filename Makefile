# make build   Install what is missing, and build the programs into build/bin.
# make run     Build, then serve examples/tiny-kimi.
# make test    Build everything, then run the unit and end-to-end tests.
# make package Build a Debian package into build/package.
# make lint    Check format, lint and types.
# make check-kernels  Check the sm_100 and sm_120 code for faults that Hopper hides.
# make gpu-test       Build everything, then run the tests that need a GPU.
# make sanitize       Run the server's and scheduler's threaded tests under sanitizers.
# make fuzz           Fuzz each parser for FUZZ_SECONDS of CPU time.
#
# BUILD_DIR=DIR builds elsewhere. KDTREE_CUDA=ON or OFF overrides the default,
# which is OFF only on a machine with neither an NVIDIA GPU nor CUDA 13.
# CMAKE_ARGS goes to CMake, and SERVER_ARGS to the server of `make run`.

BUILD_DIR ?= build
BIN_DIR := $(BUILD_DIR)/bin
FUZZ_SECONDS ?= 600

# The PCI bus shows a GPU that has no driver yet; containers and WSL may not.
NVIDIA_GPU := $(shell grep -qsx 0x10de /sys/bus/pci/devices/*/vendor || \
                      nvidia-smi -L >/dev/null 2>&1 && echo yes)
KDTREE_CUDA ?= $(if $(NVIDIA_GPU)$(shell scripts/find-nvcc.sh),ON,OFF)
ifeq ($(KDTREE_CUDA),ON)
  CUDA_DEPS := cuda
  # The shell looks for nvcc when the recipe runs, after it has been installed.
  CUDA_ARGS := -DCMAKE_CUDA_COMPILER="$$(scripts/find-nvcc.sh)" -DCMAKE_CUDA_COMPILER_LAUNCHER=ccache
else ifneq ($(KDTREE_CUDA),OFF)
  $(error KDTREE_CUDA is "$(KDTREE_CUDA)", but must be ON or OFF)
endif

# Left to itself, the server would pass over a GPU whose driver is missing, and
# refuse one in a build without CUDA.
RUN_DEVICE := $(if $(CUDA_DEPS),$(if $(NVIDIA_GPU),cuda,auto),cpu)
RUN_ARGS := $(if $(filter --device%,$(SERVER_ARGS)),,--device $(RUN_DEVICE)) $(SERVER_ARGS)

VENV := .venv/installed
SOURCE_DIRS := base client engine kernels server tests

.PHONY: build package run test gpu-test sanitize fuzz lint check-kernels configure
# Ninja does the parallel work, and the environment must precede `configure`.
.NOTPARALLEL:

build: configure
	cmake --build $(BUILD_DIR) --target server/all client/all tests/bench/all

package: configure
	scripts/install-deps.sh package
	cmake --build $(BUILD_DIR) --target kdtree-server kdtree
	cpack --config $(BUILD_DIR)/CPackConfig.cmake

run: configure
	cmake --build $(BUILD_DIR) --target kdtree-server kdtree
	@printf '\nOnce the server is ready, try this in another terminal:\n\n  %s demo\n\n' $(BIN_DIR)/kdtree
	$(BIN_DIR)/kdtree-server --model examples/tiny-kimi/target \
	  --draft-model examples/tiny-kimi/draft --speculation tree:16 $(RUN_ARGS)

test: $(VENV) configure
	cmake --build $(BUILD_DIR)
	ctest --test-dir $(BUILD_DIR) --output-on-failure --no-tests=error --parallel $$(nproc)
	KDTREE_BIN_DIR=$(abspath $(BIN_DIR)) .venv/bin/python -m pytest tests/e2e

gpu-test: $(VENV) configure
	cmake --build $(BUILD_DIR)
	BUILD_DIR=$(BUILD_DIR) scripts/gpu-tests.sh tests

sanitize:
	scripts/install-deps.sh build
	scripts/sanitize.sh $(BUILD_DIR)/asan address,undefined
	scripts/sanitize.sh $(BUILD_DIR)/tsan thread

fuzz: $(VENV)
	scripts/install-deps.sh build fuzz
	cmake -S . -B $(BUILD_DIR)/fuzz -G Ninja -DCMAKE_CXX_COMPILER=clang++ \
	  -DCMAKE_CXX_COMPILER_LAUNCHER=ccache -DKDTREE_CUDA=OFF -DKDTREE_FUZZ=ON
	cmake --build $(BUILD_DIR)/fuzz --target tests/fuzz/all
	scripts/fuzz.sh $(BUILD_DIR)/fuzz $(FUZZ_SECONDS)

check-kernels: $(VENV) configure
	cmake --build $(BUILD_DIR) --target kdtree_cuda
	.venv/bin/python scripts/check_kernels.py $(BUILD_DIR)/kernels/cuda/libkdtree_cuda.a

lint: $(VENV) configure
	scripts/install-deps.sh lint
	find $(SOURCE_DIRS) -regex '.*\.\(h\|cc\|cu\|cuh\)' | xargs clang-format --dry-run --Werror
	.venv/bin/ruff check
	.venv/bin/ruff format --check
	.venv/bin/mypy
	cmake --build $(BUILD_DIR) --target kdtree_load_proto kdtree_ranks_proto
	run-clang-tidy -quiet -p $(BUILD_DIR) -j $$(nproc) '(?<!\.pb)\.cc$$'

configure:
	scripts/install-deps.sh build $(CUDA_DEPS)
	$(if $(CUDA_DEPS),,@echo "Building for the CPU only.")
	cmake -S . -B $(BUILD_DIR) -G Ninja -DCMAKE_CXX_COMPILER_LAUNCHER=ccache \
	  -DKDTREE_CUDA=$(KDTREE_CUDA) $(CUDA_ARGS) $(CMAKE_ARGS)

$(VENV): requirements-dev.txt
	scripts/install-deps.sh test package
	python3 -m venv .venv
	.venv/bin/python -m pip install --quiet --requirement $<
	touch $@
