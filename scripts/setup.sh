#!/usr/bin/env bash
# Make .venv, with vsgl and its test tools in it. Does nothing if that is up to date.
set -euo pipefail
cd "$(dirname "$0")/.."
python=${PYTHON:-python3}
wanted=$(cat pyproject.toml scripts/constraints.txt | cksum)
[ "$(cat .venv/installed 2>/dev/null)" != "$wanted" ] || exit 0

if ! "$python" -c 'import sys; sys.exit(sys.version_info < (3, 11))'; then
  echo "vsgl needs Python 3.11 or later; set PYTHON to one" >&2
  exit 1
fi
echo "Installing into .venv; the first time takes a few minutes" >&2
"$python" -m venv .venv
if ! .venv/bin/pip install --constraint scripts/constraints.txt --editable '.[dev]' > .venv/install.log 2>&1; then
  tail -n 30 .venv/install.log >&2
  exit 1
fi
echo "$wanted" > .venv/installed
