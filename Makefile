PYTHON ?= python3
BIN = .venv/bin
PIP_INSTALL = -m pip install --quiet --disable-pip-version-check --constraint constraints.txt
STACKS = .venv-stacks
PINS = tests/stacks/environments
# Compiling all of a large environment takes longer than the tests that use a little of it. They compile that once.
unexport PYTHONDONTWRITEBYTECODE
PIP_INSTALL_PINS = -m pip install --quiet --disable-pip-version-check --no-compile -e . -r
PYTEST = -m pytest -n 2
SLOW_TO_START = tests/examples tests/ranks tests/test_ray.py

.PHONY: demo docs lint-workflow test test-stacks test-examples test-libraries test-releases test-azure bench soak minio azurite

demo: .venv-demo/installed
	.venv-demo/bin/python examples/demo.py

docs: .venv-docs/installed
	NO_MKDOCS_2_WARNING=1 .venv-docs/bin/mkdocs build
	@echo "The manual is at build/site/index.html"

lint-workflow: .tools/actionlint/bin/actionlint
	$< .github/workflows/*.yml

test: .venv/installed minio
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/python -m compileall -q src
	$(BIN)/pytest -n 2 --dist loadgroup $(addprefix --ignore=,$(SLOW_TO_START))

test-stacks: test-examples test-libraries test-releases test-azure

test-examples: .venv/installed minio
	$(BIN)/python $(PYTEST) --dist loadgroup $(SLOW_TO_START)

test-libraries: $(STACKS)/libraries/installed
	$(STACKS)/libraries/bin/python $(PYTEST) --dist loadfile tests/stacks --ignore tests/stacks/test_oldest.py

test-releases: $(STACKS)/oldest/installed $(STACKS)/between/installed
	$(STACKS)/oldest/bin/python $(PYTEST) tests/stacks/test_oldest.py tests/tree tests/exact tests/envs tests/devices tests/test_weights.py
	$(STACKS)/oldest/bin/python $(PYTEST) tests/sb3 -k "(killed_twice and (ppo or sac)) or comes_back or lacks or it_acts"
	$(STACKS)/between/bin/python $(PYTEST) tests/envs

test-azure: .venv/installed azurite
	$(BIN)/python $(PYTEST) -m azurite tests/storage

bench: .venv/installed-bench minio
	$(BIN)/python benchmarks/run.py $(ONLY)

soak: .venv/installed-soak
	RLSTASH_SOAK=1 RLSTASH_LARGE=1 $(BIN)/pytest -n 2 --dist loadgroup --timeout 0 tests/proof tests/store tests/ranks tests/publish
	$(BIN)/python tests/soak.py
	$(BIN)/python tests/fuzz/manifests.py 60
	for target in pickle tensorflow torch; do $(BIN)/python tests/fuzz/foreign.py $$target 60 || exit; done

# The bucket tests start this S3 server on loopback, and skip without it.
minio:
	@if [ -x .tools/minio/bin/minio ] || command -v minio >/dev/null; then :; \
	elif command -v micromamba >/dev/null; then micromamba create --quiet -y -p "$(CURDIR)/.tools/minio" -c conda-forge minio-server; \
	else echo "Neither minio nor micromamba is installed, so the bucket tests will be skipped."; fi

.tools/actionlint/bin/actionlint:
	micromamba create --quiet -y -p "$(CURDIR)/.tools/actionlint" -c conda-forge actionlint=1.7.12

# The az:// tests start this emulator on loopback.
azurite: .tools/azurite/node_modules/.bin/azurite-blob

.tools/azurite/node_modules/.bin/azurite-blob:
	mkdir -p .tools/azurite
	npm install --silent --prefix "$(CURDIR)/.tools/azurite" --no-package-lock --no-audit --no-fund --ignore-scripts azurite@3.35.0

$(STACKS)/%/installed: pyproject.toml $(PINS)/%.txt
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/python $(PIP_INSTALL_PINS) $(PINS)/$*.txt
	touch $@

# pip's torch 2.1 is a CUDA build of several GB.
$(STACKS)/oldest/installed: pyproject.toml $(PINS)/oldest.txt
	micromamba create --quiet -y -p "$(CURDIR)/$(@D)" -c conda-forge python=3.11 "pytorch=2.1.2=cpu_generic*" numpy=1.26.4 pip
	$(@D)/bin/python $(PIP_INSTALL_PINS) $(PINS)/oldest.txt
	touch $@

.venv-demo/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv-demo
	.venv-demo/bin/python $(PIP_INSTALL) -e . torch gymnasium
	touch $@

.venv-docs/installed: constraints.txt
	$(PYTHON) -m venv .venv-docs
	.venv-docs/bin/python $(PIP_INSTALL) mkdocs mkdocs-material mkdocstrings-python ruff
	touch $@

.venv/installed: pyproject.toml constraints.txt requirements-test.txt
	$(PYTHON) -m venv .venv
	$(BIN)/python $(PIP_INSTALL) -e ".[all]" -r requirements-test.txt
	touch $@

.venv/installed-bench: .venv/installed
	$(BIN)/python $(PIP_INSTALL) orbax-checkpoint transformers
	touch $@

.venv/installed-soak: .venv/installed
	$(BIN)/python $(PIP_INSTALL) atheris
	touch $@
