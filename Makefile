PYTHON ?= python3
BIN := .venv/bin
INSTALLED := .venv/.installed
LIBRARIES := .venv-libraries
NEWEST ?= 3.15

# The tests start hundreds of processes, and each would compile the source again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: test lint servers bytecode test-slow test-console unit stub diagrams browser soak fuzz test-deployment test-kubernetes test-libraries test-real-model test-budget test-deferred test-faults test-s3 test-registry test-logins test-lowest test-newest chaos demo bench clean

test: $(INSTALLED)
	$(MAKE) -j4 lint browser servers bytecode
	$(BIN)/pytest -n 4 --dist worksteal -m "not slow"

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/mypy fanfold/client/clients.py
	$(BIN)/lint-imports

servers: $(INSTALLED)
	$(BIN)/fanfold local start

# Else each of pytest's processes would compile the same modules at the same time.
bytecode: $(INSTALLED)
	-$(BIN)/pytest --collect-only >/dev/null

test-slow: $(INSTALLED) browser
	$(BIN)/pytest -n 3 -m slow

test-console: $(INSTALLED) browser
	$(BIN)/pytest -n 2 --dist loadfile tests/console

# The rules, with no servers.
unit: $(INSTALLED)
	$(BIN)/pytest -n 2 --dist worksteal -m "not slow" tests/unit

# What editors and type checkers know of the clients' methods.
stub: $(INSTALLED)
	$(BIN)/python tools/client_stub.py

# The manual's state diagrams.
diagrams: $(INSTALLED)
	$(BIN)/python tools/state_diagrams.py

# The console's tests drive the Chromium on PATH, or else Playwright's. Root gets Debian's, with its libraries.
browser: $(INSTALLED)
	@if command -v chromium >/dev/null; then :; \
	elif [ "$$(id -u)" = 0 ] && command -v apt-get >/dev/null; then apt-get update -qq && apt-get install -y -qq --no-install-recommends chromium fonts-liberation; \
	else $(BIN)/playwright install chromium; fi

soak: $(INSTALLED)
	FANFOLD_TEST_SEEDS=$${SEEDS:-0:1000} $(BIN)/pytest --timeout 0 \
		tests/integration/test_model_based.py tests/integration/test_model_based_edits.py

fuzz: $(INSTALLED)
	FUZZ_SCALE=20 FUZZ_SEED=$${FUZZ_SEED:-$$(date +%s)} $(BIN)/pytest -l --timeout 3600 \
		tests/properties/test_fuzz_decoding.py tests/properties/test_value_properties.py tests/integration/test_fuzz.py

test-deployment: $(INSTALLED)
	$(BIN)/pytest --timeout 900 tests/deployment/slow_*.py

# It downloads Helm, kube-apiserver and etcd from conda-forge. The test on separate hosts needs root and iproute2.
test-kubernetes: $(INSTALLED)
	$(BIN)/pytest -s -rs --timeout 900 tests/kube/slow_*.py

# LangSmith's plug-in for pytest would be loaded before the tests have cut the libraries off from the network.
test-libraries: $(LIBRARIES)/.installed
	$(LIBRARIES)/bin/pytest -p no:langsmith_plugin tests/libraries/slow_libraries.py

test-real-model: $(LIBRARIES)/.installed
	$(LIBRARIES)/bin/pytest -p no:langsmith_plugin -s --timeout 1800 tests/libraries/slow_real_model.py

test-faults: $(INSTALLED)
	$(BIN)/pytest -n 2 tests/system/slow_lasting_faults.py

# It needs SeaweedFS's `weed` on PATH, or its path in WEED.
test-s3: $(INSTALLED)
	$(BIN)/pytest tests/system/slow_s3.py
	$(BIN)/pytest -s tests/system/slow_s3_refreshes.py

test-registry: $(INSTALLED)
	$(BIN)/pytest --timeout 900 tests/deployment/slow_registry.py

test-logins: $(INSTALLED)
	$(BIN)/pytest --timeout 600 tests/deployment/slow_logins.py

# Besides the tests with no servers, these reach the services, the command, the API, the console, tables, tracing and reloading.
BOUNDS_TESTS ?= tests/unit tests/properties tests/source \
	$(patsubst %,tests/integration/test_%.py,api doctor effect_doubt exports http_client loop_timeouts registry_formats schema_registry) \
	tests/integration/test_console_pages.py::test_a_letters_buttons_are_its_remedies \
	tests/system/test_docs.py::test_the_readmes_commands_run_its_workflow \
	tests/system/test_docs.py::test_both_kinds_of_model_answer \
	tests/system/test_dev.py::test_dev_reloads_on_a_save_and_outlives_an_app_that_does_not_load \
	tests/system/test_telemetry.py::test_otlp_has_the_same_metrics
TEST_TOOLS := hypothesis jedi loguru pandas pytest pytest-timeout pyyaml ruff

test-lowest test-newest: test-%: .venv-%/.installed
	.venv-$*/bin/pytest $(BOUNDS_TESTS)

test-budget: $(INSTALLED)
	$(BIN)/pytest -s --timeout 900 tests/system/slow_budget.py

test-deferred: $(INSTALLED)
	$(BIN)/pytest tests/integration/models/slow_deferred_cases.py
	$(BIN)/pytest -s --timeout 7200 tests/system/slow_deferred_kills.py

chaos: $(INSTALLED)
	PYTHONPATH=tests $(BIN)/python -m chaos
	DEFERRED_ITEMS=5000 $(BIN)/pytest -s --timeout 1200 tests/system/slow_deferred_kills.py

demo: $(INSTALLED)
	$(BIN)/fanfold run examples/triage.py --input '{"path": "examples/tickets.csv"}'

bench: $(INSTALLED)
	$(BIN)/python -m benchmarks.compare

# The local servers and their data are not touched: they belong to the user, not to this checkout.
clean:
	rm -rf .venv $(LIBRARIES) .venv-lowest .venv-newest dist .hypothesis .import_linter_cache .mypy_cache .pytest_cache .ruff_cache
	find . -name __pycache__ -prune -exec rm -rf {} +

$(INSTALLED): pyproject.toml constraints.txt | $(BIN)/pip
	$(BIN)/pip install --quiet -c constraints.txt uv
	$(BIN)/uv pip install --quiet --python .venv -c constraints.txt -e '.[dev,examples,registry]'
	touch $@

$(LIBRARIES)/.installed: pyproject.toml constraints.txt tests/libraries/requirements.txt
	$(PYTHON) -m venv $(LIBRARIES)
	grep -v -e '^cachetools==' -e '^jiter==' constraints.txt > $(LIBRARIES)/constraints.txt
	$(LIBRARIES)/bin/pip install --quiet -c $(LIBRARIES)/constraints.txt -r tests/libraries/requirements.txt -e .
	touch $@

.venv-lowest/.installed: pyproject.toml Makefile
	$(PYTHON) -m venv --clear $(@D)
	$(@D)/bin/pip install --quiet uv
	$(@D)/bin/uv pip install --quiet --python $(@D) --resolution lowest-direct -e '.[registry,tables]' 'openai>=3' 'anthropic>=1'
	$(@D)/bin/pip freeze --exclude-editable > $(@D)/lowest.txt
	$(@D)/bin/uv pip install --quiet --python $(@D) -c $(@D)/lowest.txt $(TEST_TOOLS)
	touch $@

.venv-newest/.installed: pyproject.toml Makefile $(INSTALLED)
	"$$(PYTHONPATH=tests $(BIN)/python -c 'from deployment.programs import python; print(python("$(NEWEST)"))')" -m venv --clear $(@D)
	$(@D)/bin/pip install --quiet --only-binary :all: -e '.[registry,tables]' openai anthropic $(TEST_TOOLS)
	touch $@

$(BIN)/pip:
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("Fanfold needs Python 3.11 or later. Name one, as in: make PYTHON=python3.12")'
	$(PYTHON) -m venv .venv
