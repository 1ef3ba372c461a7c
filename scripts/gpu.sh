#!/usr/bin/env bash
# Every GPU test and benchmark, on random checkpoints, with no network. Needs vsgl[dev] and a CUDA build of torch.
set -euo pipefail
cd "$(dirname "$0")/.."
python=${PYTHON:-python3}
"$python" -c 'import sys, torch; sys.exit(0 if torch.cuda.is_available() else "torch sees no GPU")'
export HF_HUB_OFFLINE=1
timeout 330 "$python" -m pytest tests/gpu -m "" -rs
timeout 240 "$python" scripts/bench/gpu.py
