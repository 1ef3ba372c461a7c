#!/usr/bin/env bash
# Every GPU test and benchmark, on random checkpoints, with no network. Needs vsgl[dev] and a CUDA build of torch,
# and for Triton a C compiler and Python's headers.
set -euo pipefail
cd "$(dirname "$0")/.."
python=${PYTHON:-python3}
"$python" -c 'import sys, torch; sys.exit(0 if torch.cuda.is_available() else "torch sees no GPU")'
export HF_HUB_OFFLINE=1
status=0
timeout 380 "$python" -m pytest tests/gpu -m "" -rs || status=1
timeout 200 "$python" scripts/bench/gpu.py || status=1
exit $status
