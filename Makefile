PYTHON ?= python3
# The versions that the figures in docs/ were measured with.
TORCH := torch==2.13.0
OLDEST := torch==2.11.0 transformers==5.17.0
AVX2 := ONEDNN_MAX_CPU_ISA=AVX2 ATEN_CPU_CAPABILITY=avx2 MKL_ENABLE_INSTRUCTIONS=AVX2
PEERS := --peers-python .venv-peers/bin/python

# These need more than the project's own environment, and have targets of their own.
HERE := not cluster and not cuda_build
# A worker that has finished its share takes tests from the other's.
PARALLEL := -q -n 2 --dist worksteal
# No test in these has a deadline, so they can take what the cluster's tests leave idle.
UNHURRIED := tests/parallel tests/kernels tests/resolve tests/plan

# Over another Python's environment, venv rewrites the config but keeps the old interpreter, which breaks it. So an
# environment keeps the Python that made it, and is made anew only if that one is gone.
MAKE_VENV = $(if $(realpath $(@D)/bin/python),$(realpath $(@D)/bin/python) -m venv,$(PYTHON) -m venv --clear) $(@D)
WHICH_PYTHON := -c 'import sys; print(sys.base_prefix, sys.version)'

# Each worker, fork server and started command would otherwise compile plait and the tests anew.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: setup warm-up demo test test-slow slow-unhurried slow-others test-cluster test-gpu gpu-wheels test-cuda-build sweep soak lint test-oldest census races bench bench-gpu

setup: .venv/ready
ifneq ($(origin PYTHON),file)
	@[ "$$($(PYTHON) $(WHICH_PYTHON))" = "$$(.venv/bin/python $(WHICH_PYTHON))" ] || \
		echo ".venv keeps the Python that made it. To use $(PYTHON), remove .venv first." >&2
endif

# What the first tests would otherwise wait for: bytecode, and the emulator where this build of torch can run it.
warm-up: setup
	.venv/bin/python -c "import tests.support.preload, datasets, matplotlib.figure"
	-.venv/bin/python -m tests.emulator

demo: setup
	.venv/bin/plait train examples/demo.yaml

test: setup
	.venv/bin/pytest $(PARALLEL) -m "not gpu and not slow and not sweep and $(HERE)"
	.venv/bin/pytest $(PARALLEL) -rs -m "gpu and not slow and not sweep" tests/gpu

test-slow: slow-unhurried slow-others

slow-unhurried: setup
	nice -n 19 .venv/bin/pytest $(PARALLEL) -m "slow and not gpu and not sweep" $(UNHURRIED)

slow-others: setup
	.venv/bin/pytest $(PARALLEL) -m "slow and not gpu and not sweep" $(addprefix --ignore=,$(UNHURRIED))
	.venv/bin/pytest $(PARALLEL) -rs -m "gpu and slow and not sweep" tests/gpu

# This and bench-gpu use the machine's own Python, since it may have no network and brings its own build of torch.
test-gpu:
	$(PYTHON) -m tests.gpu $(ARGS)

gpu-wheels: setup
	.venv/bin/python -m tests.support.wheels $(ARGS)

# torch 2.11 comes as a CUDA build, with the Triton that belongs to it.
test-cuda-build: .venv-oldest/ready
	.venv-oldest/bin/pytest -q tests/cuda_build

test-cluster: setup
	tests/cluster/install.sh
	.venv/bin/pytest -q -n 3 -m cluster tests/cluster

sweep: setup
	.venv/bin/pytest $(PARALLEL) -m "sweep and not gpu"
	.venv/bin/pytest $(PARALLEL) -rs -m "gpu and sweep" tests/gpu
	PLAIT_DRAWS=200 .venv/bin/pytest $(PARALLEL) tests/engine/test_drawn.py

soak: setup
	.venv/bin/python -m tests.soak $(ARGS)

lint: setup
	.venv/bin/ruff check .
	.venv/bin/ruff format --check .
	.venv/bin/mypy
	.venv/bin/lint-imports

test-oldest: .venv-oldest/ready
	.venv-oldest/bin/pytest $(PARALLEL) -m "not gpu and not sweep and $(HERE)"

census: setup
	.venv/bin/python -m tests.census $(ARGS)

# A lead that comes only from wider instructions would reach neither other processors nor a GPU.
races: setup .venv-peers/ready
	$(AVX2) .venv/bin/python -m benchmarks.race $(PEERS) $(ARGS)
	.venv/bin/python -m benchmarks.race $(PEERS) $(ARGS)

bench: races
	$(AVX2) .venv/bin/python -m benchmarks.images $(PEERS)
	.venv/bin/python -m benchmarks.images $(PEERS)
	$(AVX2) .venv/bin/python -m benchmarks.grpo $(PEERS)
	.venv/bin/python -m benchmarks.grpo $(PEERS)
	.venv/bin/python -m benchmarks.startup $(PEERS)
	.venv/bin/python -m benchmarks.overhead
	.venv/bin/python -m benchmarks.flatness
	.venv/bin/python -m benchmarks.resident_memory
	.venv/bin/python -m benchmarks.shares
	.venv/bin/python -m benchmarks.bubbles
	.venv/bin/python -m benchmarks.balance
	.venv/bin/python -m benchmarks.traffic
	.venv/bin/python -m benchmarks.muon
	.venv/bin/python -m benchmarks.saves
	.venv/bin/python -m benchmarks.generation
	.venv/bin/python -m benchmarks.tokenizing
	.venv/bin/python -m benchmarks.streaming
	.venv/bin/python -m benchmarks.estimates
	.venv/bin/python -m benchmarks.estimates.published
	.venv/bin/python -m benchmarks.estimates.tries

bench-gpu:
	PYTHONPATH=src:$$PYTHONPATH $(PYTHON) -m benchmarks.gpu $(ARGS)

.venv/ready: pyproject.toml
	$(MAKE_VENV)
	.venv/bin/pip install -q $(TORCH)
	.venv/bin/pip install -q -e '.[dev]'
	touch $@

.venv-oldest/ready: pyproject.toml
	$(MAKE_VENV)
	.venv-oldest/bin/pip install -q $(OLDEST) pytest pytest-timeout pytest-xdist trl -e '.[math,quantize,wandb]'
	touch $@

.venv-peers/ready: benchmarks/requirements.txt
	$(MAKE_VENV)
	.venv-peers/bin/pip install -q $(TORCH)
	.venv-peers/bin/pip install -q -r $<
	touch $@
