#!/usr/bin/env bash
# Install and run the tests, two files at a time. Arguments go to pytest.
set -euo pipefail
cd "$(dirname "$0")/.."
scripts/setup.sh
exec .venv/bin/pytest --numprocesses 2 --dist loadfile --no-loadscope-reorder "$@"
