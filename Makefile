PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test peers

demo: .venv/.runtime
	$(BIN)/feint demo

test: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses auto --maxprocesses 4 --dist worksteal

# The tools that benchmarks/ compares with. torchattacks and adv-lib pin old versions of what they need.
peers: .venv/.runtime
	$(BIN)/pip install --quiet pyautoattack foolbox quantus adversarial-robustness-toolbox statsmodels
	$(BIN)/pip install --quiet --no-deps torchattacks adv-lib

$(BIN)/pip:
	$(PYTHON) -m venv .venv

.venv/.runtime: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --editable .
	touch $@

.venv/.dev: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --editable '.[dev]'
	touch $@ .venv/.runtime
