PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
PYTEST := pytest --numprocesses 2 --dist loadfile --no-loadscope-reorder
INSTALL := $(BIN)/python -m pip install --disable-pip-version-check --constraint constraints.txt

# The tests start hundreds of processes, and each would compile the source again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: run test test-fast lint test-compiled test-vllm test-cluster test-monitoring test-rdma bench-peer

run: $(VENV)/.run-installed
	exec $(BIN)/pdrouter up $(ARGS)

test: lint
	$(BIN)/$(PYTEST) $(ARGS)

# Quick tests that together touch every package.
FAST := $(addprefix tests/, \
	cli/test_arguments.py cli/test_flags.py config deploy/test_files.py doctor/test_host.py \
	e2e/test_up.py::test_the_printed_curl_example_is_split_at_once \
	engines/test_vllm.py engines/test_sglang.py fuzz hardware host translate/test_requests.py workloads \
	gateway/admin/test_explain.py gateway/fleet/test_health.py gateway/fleet/kubernetes/test_pods.py \
	gateway/frontend/test_connection.py gateway/kv_events/test_locator.py gateway/protocol \
	gateway/proxy/test_requests.py gateway/proxy/test_migration.py gateway/telemetry \
	kvtransfer/test_parts.py kvtransfer/test_format.py kvtransfer/vllm/test_handoff.py \
	measure/test_load.py measure/test_scenarios.py measure/reports/test_files.py \
	pair_probe/test_compare.py pair_probe/test_routing.py planner/test_command.py \
	routing/test_dispatcher.py routing/test_placement.py routing/prefix simulate \
	worker/engine/test_scheduler.py worker/test_torch_parts.py)

test-fast: $(VENV)/.dev-installed
	$(BIN)/ruff check .
	$(BIN)/$(PYTEST) --quiet $(FAST) $(ARGS)

lint: $(VENV)/.dev-installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# The gateway's tests against the compiled wheel. `make test` runs only the token path's.
test-compiled: $(VENV)/.dev-installed
	rm -rf dist/compiled
	$(BIN)/python -m bench.harness.compiled dist/compiled
	cd dist/compiled && PYTHONPATH=$$PWD $(abspath $(BIN))/$(PYTEST) \
		tests/http tests/fuzz tests/gateway --deselect tests/http/test_compiled.py $(ARGS)

test-vllm: $(VENV)/.dev-installed
	tests/real_vllm/run.sh $(ARGS)

test-cluster: $(VENV)/.dev-installed
	tests/cluster/run.sh $(ARGS)

test-monitoring: $(VENV)/.dev-installed
	tests/monitoring/run.sh $(ARGS)

test-rdma: $(VENV)/.dev-installed
	tests/rdma/run.sh $(ARGS)

# What the benchmarks in bench/ compare with: two real routers, and other routers' rules.
bench-peer: $(VENV)/.dev-installed
	$(INSTALL) --editable bench/peer_rules
	$(PYTHON) -m venv .venv-peer
	.venv-peer/bin/python -m pip install --disable-pip-version-check vllm-router==0.1.17 smg==1.13.0

$(BIN)/python:
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("pdrouter needs Python 3.11 or newer. Name one: make PYTHON=python3.11")'
	$(PYTHON) -m venv $(VENV)

$(VENV)/.run-installed: pyproject.toml constraints.txt | $(BIN)/python
	$(INSTALL) --editable '.[worker,ucx]'
	touch $@

$(VENV)/.dev-installed: pyproject.toml constraints.txt | $(BIN)/python
	$(INSTALL) --editable '.[worker,ucx,kubernetes,bench,dev]'
	touch $@ $(VENV)/.run-installed
