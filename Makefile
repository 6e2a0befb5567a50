# The directory to measure, and further flags for `nvmebench sweep`.
DIR = .sweep
ARGS =
PYTHON = python3
export DIR PYTHON

BIN := .venv/bin
OLDEST := .venv/oldest
WITH_OLDEST := PYTHONPATH="$$PWD/$(OLDEST)" TORCH_EXTENSIONS_DIR="$$PWD/$(OLDEST)/operators"
# Each worker needs a few GiB. The order of the tests is that of tests/support/side_by_side.py.
ON_ALL_CORES := --numprocesses auto --maxprocesses 8 --dist loadgroup --no-loadscope-reorder
SUITE := $(BIN)/python scripts/suites.py test

.PHONY: sweep test test-fast test-resumes test-oldest test-qemu test-slurm test-rigs gpu-kit test-gpu fuzz
.PHONY: setup dev lint operators oldest

sweep: setup
	@[ "$$DIR" != .sweep ] || mkdir -p .sweep
	$(BIN)/nvmebench sweep $(ARGS) -- "$$DIR"

test:
	$(MAKE) --no-print-directory --jobs 2 lint operators
	$(BIN)/pytest $(ON_ALL_CORES) --durations 25

dev: setup
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[dev]'

lint: dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

operators: setup
	$(BIN)/python -m tests.support.operators

# Run after `make test`: the tests that start no DeepSpeed, with nothing installed first.
test-fast:
	$(BIN)/pytest $(ON_ALL_CORES) -m 'not slow and not qemu and not slurm'

# Run after `make test`, which takes only some of these: kills and resumes each framework on one and two ranks.
test-resumes: operators
	$(BIN)/pytest $(ON_ALL_CORES) -m 'slow' tests/runtime/test_frameworks.py

# The oldest supported DeepSpeed, with its operators in a cache of their own.
oldest: setup
	[ -d $(OLDEST)/deepspeed ] || DS_ACCELERATOR=cpu $(BIN)/pip install --quiet --no-deps --no-build-isolation --target $(OLDEST) deepspeed==0.16.3
	$(WITH_OLDEST) $(BIN)/python -m tests.support.operators

# Run these three after `make test`. Each notes in .ci/passed/ that it passed, which spares CI from running it.
test-oldest: oldest
	$(WITH_OLDEST) $(SUITE) oldest $(ON_ALL_CORES) --durations 10

test-qemu: setup
	$(SUITE) qemu --durations 5

test-slurm: operators
	$(SUITE) slurm --durations 5

# Run after `make test`: all tests under QEMU and Slurm, the slowest too. See docs/rigs.md. ARGS go to pytest.
test-rigs: operators
	$(BIN)/pytest -m 'qemu or slurm' $(ARGS)

# Run after `make test`, where there is a network: gathers what a GPU node may lack into gpu-kit/.
# NODE_PYTHON is the version of its Python, such as 3.12, if that is not the one here.
gpu-kit:
	$(BIN)/python scripts/gpu_kit.py pack $(NODE_PYTHON)

# With PYTHON's own torch, and no network: see docs/gds.md. ARGS go to pytest.
test-gpu:
	"$$PYTHON" scripts/gpu_kit.py test "$$DIR" $(ARGS)

# Run after `make test`: the property tests on fresh random inputs.
fuzz: setup
	$(BIN)/pytest -m hypothesis --hypothesis-profile fuzz

setup:
	@sh scripts/setup.sh
