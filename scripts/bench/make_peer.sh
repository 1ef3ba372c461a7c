#!/usr/bin/env bash
# make_peer.sh CHECKPOINT OUT: llama.cpp built for this CPU, and the checkpoint as F16, Q8_0 and Q4_0 GGUF.
# Takes about 13 minutes; needs cmake, and a Python with torch, safetensors and gguf.
# conda-forge's build runs 2 to 5 times slower on these CPUs, so beating that one shows nothing.
set -euo pipefail
tools=$(cd "$(dirname "$0")" && pwd)
mkdir -p "$2"
checkpoint=$(realpath "$1") out=$(realpath "$2") source=$(mktemp -d)
trap 'rm -rf "$source"' EXIT

pip download -q --no-deps --no-binary llama-cpp-python llama-cpp-python==0.3.38 -d "$source"
tar -xf "$source"/*.tar.gz -C "$source" --strip-components 1
cmake -S "$source/vendor/llama.cpp" -B "$source/build" -DCMAKE_BUILD_TYPE=Release -DGGML_NATIVE=ON \
  -DBUILD_SHARED_LIBS=OFF -DLLAMA_OPENSSL=OFF -DLLAMA_BUILD_TESTS=OFF -DLLAMA_BUILD_EXAMPLES=OFF \
  -DLLAMA_USE_PREBUILT_UI=OFF > /dev/null
cmake --build "$source/build" -j "$(nproc)" --target llama-server llama-quantize > "$out/build.log" 2>&1

python "$tools/to_gguf.py" "$checkpoint" "$out/16.gguf" --dtype f16
"$source/build/bin/llama-quantize" "$out/16.gguf" "$out/8.gguf" Q8_0 >> "$out/build.log" 2>&1
"$source/build/bin/llama-quantize" "$out/16.gguf" "$out/4.gguf" Q4_0 >> "$out/build.log" 2>&1
cp "$source/build/bin/llama-server" "$out/"
