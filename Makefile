# Each target sets up the virtual environment that it needs.
PYTHON ?= python3
OLDEST = torch==2.11.0 safetensors==0.8.0 msgspec==0.19.0 numpy==1.26.0 tqdm==4.66.0 transformers==5.27.0 \
	accelerate==1.1.0 fsspec==2025.3.0 aiohttp==3.12.0 hypothesis==6.100.0
NEWEST = torch transformers
# The tests run on every core, so that each of them should use one.
PYTEST = OMP_NUM_THREADS=1 $(1)/bin/python -m pytest -q -n auto --dist loadfile

.PHONY: demo test test-sweeps test-peers test-conda lint benchmark test-bounds

demo: .venv/has-pinned
	.venv/bin/python docs/examples/demo.py

test: .venv/has-dev
	$(call PYTEST,.venv) -m 'not sweep'

# These are few and long, so they are shared out one by one.
test-sweeps: .venv/has-dev
	$(call PYTEST,.venv) -m sweep --dist load

test-peers: .venv-peers/has-peers
	$(call PYTEST,.venv-peers) tests/peers

# conda-forge builds Python on an old C library, so its `os` lacks calls and constants that other builds have.
test-conda: .venv-conda/has-test
	.venv-conda/bin/python docs/examples/demo.py
	$(call PYTEST,.venv-conda)

lint: .venv/has-dev
	.venv/bin/ruff check .
	.venv/bin/ruff format --check .
	.venv/bin/mypy

benchmark: .venv-benchmark/has-benchmark
	.venv-benchmark/bin/python -m benchmarks $(CASES)

test-bounds:
	$(PYTHON) -m venv .venv-oldest
	.venv-oldest/bin/python -m pip install -q $(OLDEST) -e '.[test]'
	$(call PYTEST,.venv-oldest)
	$(PYTHON) -m venv .venv-newest
	.venv-newest/bin/python -m pip install -q --upgrade $(NEWEST) -e '.[test]'
	$(call PYTEST,.venv-newest)

.venv/has-%: pyproject.toml
	test -d .venv || $(PYTHON) -m venv .venv
	.venv/bin/python -m pip install -q -e '.[$*]'
	touch $@

# Apart, since transformers imports some of these libraries wherever they are installed, which would slow every test.
.venv-peers/has-peers .venv-benchmark/has-benchmark: pyproject.toml
	test -d $(@D) || $(PYTHON) -m venv $(@D)
	$(@D)/bin/python -m pip install -q -e '.[$(@F:has-%=%)]'
	touch $@

# The packaging tests link setuptools by its list of files, which conda's build of it lacks.
.venv-conda/has-test: pyproject.toml
	test -d .venv-conda || micromamba create -q -y -p ./.venv-conda --override-channels -c conda-forge python=3.11 pip
	.venv-conda/bin/python -m pip install -q --force-reinstall setuptools
	.venv-conda/bin/python -m pip install -q -e '.[pinned,test]'
	touch $@
