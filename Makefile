PYTHON ?= python3
RUN_ENV := .venv-run
DEV_ENV := .venv
TRAINERS_ENV := .venv-trainers
BENCH_ENV := .venv-bench
# The tests that need long runs: the tuner on simulated machines, a cluster, very large pipelines, an interrupt at every
# line, kills, databases, random pipelines, fuzzing, earlier releases, JAX, a loader's workers, and the examples.
SCALE_TESTS := tests/tuner tests/report/test_explain.py tests/test_dask.py tests/ops/test_long_chains.py \
	tests/ops/mixing/test_base.py tests/ops/grouping/test_stragglers.py tests/io/test_cancelled_listings.py \
	tests/runtime/test_parallel_restore.py tests/runtime/test_interrupts.py tests/ops/cache/test_processes.py \
	tests/test_properties.py tests/test_columns.py tests/test_jax.py tests/ops/test_operator_properties.py tests/engine/test_fusion.py \
	tests/index/test_processes.py tests/torch/test_like_dataloader.py tests/torch/test_sources.py tests/torch/test_workers.py \
	tests/sinks/test_kills.py tests/sinks/test_databases.py tests/fuzz tests/release tests/examples
# The tests that need Lightning, Hugging Face's libraries or Keras.
TRAINER_TESTS := tests/trainers asyncpipe/lightning.py asyncpipe/huggingface

.PHONY: run test test-scale test-trainers docs serve-docs bench

run: $(RUN_ENV)/.installed
	$(RUN_ENV)/bin/python examples/quickstart.py $(ARGS)

test: $(DEV_ENV)/.installed docs
	@tests/install-chromium
	$(DEV_ENV)/bin/ruff check .
	$(DEV_ENV)/bin/ruff format --check .
	$(DEV_ENV)/bin/mypy
	PYRIGHT_PYTHON_IGNORE_WARNINGS=1 $(DEV_ENV)/bin/pyright --pythonpath $(DEV_ENV)/bin/python
	$(DEV_ENV)/bin/python -m compileall -q asyncpipe
	OMP_NUM_THREADS=1 $(DEV_ENV)/bin/pytest -q -rs -n 3 --dist loadfile $(addprefix --ignore=,$(SCALE_TESTS)) $(ARGS)

test-scale: $(DEV_ENV)/.installed
	@tests/install-databases
	OMP_NUM_THREADS=1 $(DEV_ENV)/bin/pytest -q -rs -n 2 --dist loadfile $(SCALE_TESTS) $(ARGS)

test-trainers: $(TRAINERS_ENV)/.installed
	OMP_NUM_THREADS=1 HF_HUB_DISABLE_TELEMETRY=1 $(TRAINERS_ENV)/bin/pytest -q -rs -n 2 $(TRAINER_TESTS) $(ARGS)

docs: $(DEV_ENV)/.installed
	$(DEV_ENV)/bin/zensical build --clean --strict

serve-docs: $(DEV_ENV)/.installed
	$(DEV_ENV)/bin/zensical serve --dev-addr 127.0.0.1:8000

bench: $(BENCH_ENV)/.installed
	$(BENCH_ENV)/bin/python -m compileall -q asyncpipe
	$(BENCH_ENV)/bin/python bench/run.py $(ARGS)

$(RUN_ENV)/.installed: pyproject.toml
	$(PYTHON) -m venv $(RUN_ENV)
	$(RUN_ENV)/bin/pip install -q -e .
	touch $@

$(DEV_ENV)/.installed: pyproject.toml
	$(PYTHON) -m venv $(DEV_ENV)
	$(DEV_ENV)/bin/pip install -q -e ".[dev]"
	touch $@

$(TRAINERS_ENV)/.installed: pyproject.toml
	$(PYTHON) -m venv $(TRAINERS_ENV)
	$(TRAINERS_ENV)/bin/pip install -q -e ".[dev-trainers]"
	touch $@

$(BENCH_ENV)/.installed: bench/requirements.txt
	$(PYTHON) -m venv $(BENCH_ENV)
	$(BENCH_ENV)/bin/pip install -q "$$(grep '^torch==' bench/requirements.txt)"
	$(BENCH_ENV)/bin/pip install -q -r bench/requirements.txt -e .
	touch $@
