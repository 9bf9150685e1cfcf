#!/usr/bin/env bash
# Install a wheel and a git URL of the last commit, with no extras, and use each outside the checkout.
# Usage: tests/install.sh [PYTHON [REQUIREMENT ...]], as in tests/install.sh python3.12 numpy==1.26.0
set -euo pipefail
root=$(cd "$(dirname "$0")/.." && pwd)
python=${1:-python3}
cd "$(mktemp -d)"
trap 'rm -rf "$PWD"' EXIT
export PIP_QUIET=1 PIP_DISABLE_PIP_VERSION_CHECK=1

cat >train.py <<'PYTHON'
import sys
import numpy as np
import rlstash

state, stop, ran = {"total": np.zeros(1)}, int(sys.argv[1]), []
run = rlstash.Run("run")
for step in run.steps(state, stop, every=2):
    run.record({"return": step})
    state["total"] += 1
    ran.append(step)
assert (ran, state["total"][0]) == (list(range(stop - 5, stop)), stop)
PYTHON

"$python" -m venv builder
builder/bin/pip wheel --no-deps "git+file://$root"
for source in rlstash-*.whl "git+file://$root"; do
    rm -rf venv run
    "$python" -m venv venv
    venv/bin/pip install "$source" "${@:2}"
    venv/bin/python train.py 5
    venv/bin/python train.py 10
    venv/bin/rlstash verify run
    (venv/bin/rlstash report run 2>&1 || true) | grep "pip install.*rlstash\[report\]"
    venv/bin/python -c "import numpy, sys; print('Fine on Python', sys.version.split()[0], 'with NumPy', numpy.__version__)"
done
