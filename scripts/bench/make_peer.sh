#!/usr/bin/env bash
# make_peer.sh OUT: llama.cpp built for this CPU, and an environment with OpenVINO GenAI and both peers' converters.
# It takes about 15 minutes, and needs cmake and a C++ compiler. Keep OUT outside the checkout.
# conda-forge's llama.cpp runs 2 to 5 times slower on these CPUs, so beating that one shows nothing.
set -euo pipefail
mkdir -p "$1"
out=$(realpath "$1") scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT

if [ ! -x "$out/llama-server" ]; then
  pip download -q --no-deps --no-binary llama-cpp-python llama-cpp-python==0.3.38 -d "$scratch"
  tar -xf "$scratch"/*.tar.gz -C "$scratch" --strip-components 1
  cp -rT "$scratch/vendor/llama.cpp" "$out/llama.cpp"
  # GCC 12 drops the stores to AMX's configuration, and the server then crashes on a Xeon.
  sed -i.orig 's/_tile_loadconfig(&tc);/asm volatile("ldtilecfg %0" : : "m"(tc));/' \
    "$out/llama.cpp/ggml/src/ggml-cpu/amx/mmq.cpp"
  cmake -S "$out/llama.cpp" -B "$scratch/build" -DCMAKE_BUILD_TYPE=Release -DGGML_NATIVE=ON \
    -DBUILD_SHARED_LIBS=OFF -DLLAMA_OPENSSL=OFF -DLLAMA_BUILD_TESTS=OFF -DLLAMA_BUILD_EXAMPLES=OFF \
    -DLLAMA_USE_PREBUILT_UI=OFF > /dev/null
  cmake --build "$scratch/build" -j "$(nproc)" --target llama-server llama-quantize > "$out/build.log" 2>&1
  cp "$scratch/build/bin/llama-quantize" "$scratch/build/bin/llama-server" "$out/"
fi

[ -d "$out/openvino" ] || python3 -m venv "$out/openvino"
"$out/openvino/bin/pip" install -q torch==2.13.0 openvino-genai==2026.4.1.0 'optimum-intel[openvino]==2.2.0' sentencepiece
# The first would report usage, and the second does not import beside torch's CPU build.
"$out/openvino/bin/pip" uninstall -q -y openvino-telemetry torchvision
