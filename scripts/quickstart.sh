#!/usr/bin/env bash
# Install, fetch a small model and stream its answer: quickstart.sh ["A question"] [--model NAME]
set -euo pipefail
root=$(dirname "$0")/..
"$root/scripts/setup.sh"
exec "$root/.venv/bin/python" "$root/examples/streaming.py" "$@"
