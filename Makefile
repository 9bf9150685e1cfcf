PYTHON ?= python3
BIN = .venv/bin
PIP_INSTALL = -m pip install --quiet --disable-pip-version-check --constraint constraints.txt

.PHONY: demo test bench soak minio

demo: .venv-demo/installed
	.venv-demo/bin/python examples/demo.py

test: .venv/installed minio
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/python -m compileall -q src
	$(BIN)/pytest -n 2 --dist loadgroup

bench: .venv/installed-bench minio
	$(BIN)/python benchmarks/run.py $(ONLY)

soak: .venv/installed-soak
	RLSTASH_SOAK=1 RLSTASH_LARGE=1 $(BIN)/pytest --timeout 0 tests/proof tests/store
	$(BIN)/python tests/soak.py
	$(BIN)/python tests/fuzz/manifests.py 60
	for target in pickle tensorflow torch; do $(BIN)/python tests/fuzz/foreign.py $$target 60 || exit; done

# The bucket tests start this S3 server on loopback, and skip without it.
minio:
	@if [ -x .tools/minio/bin/minio ] || command -v minio >/dev/null; then :; \
	elif command -v micromamba >/dev/null; then micromamba create --quiet -y -p "$(CURDIR)/.tools/minio" -c conda-forge minio-server; \
	else echo "Neither minio nor micromamba is installed, so the bucket tests will be skipped."; fi

.venv-demo/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv-demo
	.venv-demo/bin/python $(PIP_INSTALL) -e . torch gymnasium
	touch $@

.venv/installed: pyproject.toml constraints.txt requirements-test.txt
	$(PYTHON) -m venv .venv
	$(BIN)/python $(PIP_INSTALL) -e ".[all]" -r requirements-test.txt
	touch $@

.venv/installed-bench: .venv/installed
	$(BIN)/python $(PIP_INSTALL) orbax-checkpoint
	touch $@

.venv/installed-soak: .venv/installed
	$(BIN)/python $(PIP_INSTALL) atheris
	touch $@
