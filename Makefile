PYTHON ?= python3
CONFIG ?= cpu
BIN := .venv/bin
UV := .uv/bin/uv
UV_VERSION := 0.14.1
RESOLVE := --python $(BIN)/python --overrides requirements/overrides.txt
INSTALL := $(UV) pip install $(RESOLVE) --constraints requirements/constraints.txt --compile-bytecode
ONE_THREAD := OMP_NUM_THREADS=1 VLLM_CPU_OMP_THREADS_BIND=nobind
SIDE_BY_SIDE = OMP_WAIT_POLICY=PASSIVE $(ONE_THREAD) $(MAKE) --jobs=2 --keep-going --output-sync
PINS := pyproject.toml $(wildcard requirements/*.txt)

.PHONY: run test lint bench lock

run: .venv/cpu.installed
	$(BIN)/logitgate serve --config $(CONFIG)

# Two suites run side by side, as far as the memory goes.
test: .venv/dev.installed
	$(SIDE_BY_SIDE) test-served lint test-lifecycle test-unit test-switching
	$(MAKE) test-preset

test-%: .venv/dev.installed
	$(BIN)/pytest tests/$*

lint: .venv/dev.installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	PYTHONPATH=.typing $(BIN)/lint-imports --no-cache

bench: .venv/dev.installed
	$(BIN)/python -m bench

lock: .venv/pyvenv.cfg
	echo '# The versions that the tests run on. `make lock` renews them.' > requirements/constraints.new
	$(UV) pip compile pyproject.toml --extra cpu --extra dev $(RESOLVE) --no-header --no-annotate \
		>> requirements/constraints.new
	mv requirements/constraints.new requirements/constraints.txt

# $(PYTHON) only installs uv, which finds or downloads the interpreter in .python-version.
$(UV):
	$(PYTHON) -m venv .uv
	.uv/bin/python -m pip install --quiet uv==$(UV_VERSION)

.venv/pyvenv.cfg: .python-version | $(UV)
	$(UV) venv --quiet --clear --python "$$(cat .python-version)" .venv

.venv/cpu.installed: $(PINS) .venv/pyvenv.cfg
	$(INSTALL) --editable '.[cpu]'
	touch $@

.venv/dev.installed: $(PINS) .venv/pyvenv.cfg
	$(INSTALL) --editable '.[cpu,dev]'
	touch $@ .venv/cpu.installed
