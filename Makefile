PYTHON ?= python3
BIN := .venv/bin
INSTALLED := .venv/.installed

.PHONY: test programs soak fuzz test-deployment chaos demo bench clean

test: $(INSTALLED) programs
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/pytest -n 3

# The tests drive a real browser and the real kcat.
programs:
	@missing=$$(for program in chromium kcat; do command -v $$program >/dev/null || echo $$program; done); \
	sudo=$$([ "$$(id -u)" = 0 ] || echo sudo); \
	[ -z "$$missing" ] || { $$sudo apt-get update -qq && $$sudo apt-get install -y -qq $$missing; } \
	|| { echo "The tests need these on PATH:" $$missing >&2; exit 1; }

soak: $(INSTALLED)
	FANFOLD_TEST_SEEDS=$${SEEDS:-0:1000} $(BIN)/pytest tests/test_model_based.py --timeout 0

fuzz: $(INSTALLED)
	FUZZ_SCALE=20 FUZZ_SEED=$${FUZZ_SEED:-$$(date +%s)} $(BIN)/pytest -l --timeout 3600 tests/test_fuzz.py

test-deployment: $(INSTALLED)
	$(BIN)/pytest --timeout 900 tests/deployment/slow_*.py

demo: $(INSTALLED)
	$(BIN)/fanfold run examples/triage.py --input '{"path": "examples/tickets.csv"}'

bench: $(INSTALLED)
	$(BIN)/python -m benchmarks.compare

# The local servers and their data are not touched: they belong to the user, not to this checkout.
clean:
	rm -rf .venv dist .hypothesis .import_linter_cache .mypy_cache .pytest_cache .ruff_cache
	find . -name __pycache__ -prune -exec rm -rf {} +

$(INSTALLED): pyproject.toml constraints.txt | $(BIN)/pip
	$(BIN)/pip install --quiet -c constraints.txt -e '.[dev,examples]'
	touch $@

$(BIN)/pip:
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("Fanfold needs Python 3.11 or later. Name one, as in: make PYTHON=python3.12")'
	$(PYTHON) -m venv .venv
