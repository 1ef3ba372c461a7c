#!/usr/bin/env bash
# Install and run the tests, two files at a time. Arguments go to pytest.
set -euo pipefail
cd "$(dirname "$0")/.."
scripts/setup.sh
# The tests start hundreds of processes, and under PYTHONDONTWRITEBYTECODE each would compile the source again.
.venv/bin/python -m compileall -q src/vsgl/__init__.py src/vsgl/*/
exec .venv/bin/pytest --numprocesses 2 --dist loadfile --no-loadscope-reorder "$@"
