PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
PLUGINS := $(patsubst %/pyproject.toml,%,$(wildcard plugins/*/pyproject.toml))
INSTALL := $(BIN)/python -m pip install --quiet --disable-pip-version-check

.PHONY: run test test-servers lint format chaos stress differential bench lock

run: $(VENV)/.run  ## A sidecar with its own NATS and ClickHouse, to try things
	$(BIN)/sidecar dev

ifdef CLICKHOUSE
export SIDECAR_TEST_CLICKHOUSE_BINARY = clickhouse-server-$(CLICKHOUSE)
endif

test: $(VENV)/.develop  ## The whole suite; ARGS=tests/lanes runs a part, and CLICKHOUSE=24.8 runs it on that server
	PATH="$(CURDIR)/.tools/bin:$$PATH" $(BIN)/pytest -q -n 3 --dist worksteal $(ARGS)

test-servers:  ## The whole suite on each version of ClickHouse that .ci/tools installs
	status=0; for version in 24.8 25.8; do $(MAKE) test CLICKHOUSE=$$version || status=1; done; exit $$status

lint: $(VENV)/.develop
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

format: $(VENV)/.develop  ## Also regenerates the charts' schema from the settings' types
	$(BIN)/python helm/generate_schema.py
	$(BIN)/ruff check --fix-only --quiet .
	$(BIN)/ruff format .

chaos: $(VENV)/.develop  ## Random faults under load, then an exact count
	PATH="$(CURDIR)/.tools/bin:$$PATH" $(BIN)/python -m tests.chaos --faults 200 $(ARGS)

stress: $(VENV)/.develop  ## Healthy tables beside many in trouble
	$(BIN)/python -m tests.stress $(ARGS)

differential: $(VENV)/.develop  ## Random programs and requests, through the sidecar and directly
	$(BIN)/python -m tests.differential $(ARGS)

bench: $(VENV)/.develop  ## Needs wrk and .ci/tools; ARGS=--help lists its options
	PATH="$(CURDIR)/.tools/bin:$$PATH" $(BIN)/python -m tests.bench $(ARGS)

lock:  ## Pins the newest versions again; needs uv
	uv pip compile --quiet --universal --python-version 3.11 --no-header --no-annotate --upgrade \
		--all-extras --group develop pyproject.toml plugins/*/pyproject.toml --output-file requirements-dev.txt

$(BIN)/python:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "Python 3.11 or newer is needed: set PYTHON")'
	$(PYTHON) -m venv $(VENV)

# The plugins are installed editable, since the copies that the root package carries are not.
$(VENV)/.run: pyproject.toml requirements-dev.txt | $(BIN)/python
	$(INSTALL) -c requirements-dev.txt -e '.[dev]' $(addprefix -e ,$(filter-out plugins/dlq-s3,$(PLUGINS)))
	@touch $@

$(VENV)/.develop: pyproject.toml requirements-dev.txt $(addsuffix /pyproject.toml,$(PLUGINS)) | $(BIN)/python
	$(INSTALL) -r requirements-dev.txt -e . $(addprefix -e ,$(PLUGINS))
	@touch $@ $(VENV)/.run
