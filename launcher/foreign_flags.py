"""What to write here for a flag of llama-server, vLLM or SGLang that has no alias, since it means something else or
is not needed. The flags that do mean the same are the `Aliases` in `runtime/config.py`.
"""

import difflib
from collections.abc import Collection

# Each key is a list of flags.
ADVICE = {
    "--jinja": "leave it out, since the model's Jinja template is always used",
    "--tool-call-parser --enable-auto-tool-choice --reasoning-parser --reasoning-format --enable-reasoning": (
        "leave it out, since tool calls and thoughts are always parsed, in the format that the template shows"
    ),
    "--trust-remote-code": "leave it out, since vsgl has its own code for each model, and runs none from a checkpoint",
    "--enable-prefix-caching --enable-chunked-prefill -cb --cont-batching --cache-prompt --cache-reuse -kvu "
    "--kv-unified --metrics --enable-metrics --enable-cache-report --enable-prompt-tokens-details --slots "
    "--no-context-shift --disable-log-requests": "leave it out, since vsgl always works that way",
    "-fa --flash-attn --attention-backend --sampling-backend --grammar-backend --guided-decoding-backend "
    "--enable-torch-compile --compilation-config": "leave it out; --backend chooses the kernels",
    "--mlock --no-mmap --numa --load-format --tokenizer-mode --block-size --page-size --swap-space --no-warmup "
    "--distributed-executor-backend --disable-custom-all-reduce --no-webui --keep": (
        "leave it out, since vsgl has no such setting"
    ),
    "--context-shift": "leave it out; a prompt that is too long is refused, and never cut",
    "-ngl --gpu-layers --n-gpu-layers -cmoe --cpu-moe -ncmoe --n-cpu-moe -ot --override-tensor --cpu-offload-gb": (
        "write --device cuda or --device cpu, since the whole model runs on one kind of device"
    ),
    "-sm --split-mode -ts --tensor-split -mg --main-gpu -pp --pipeline-parallel-size --pp-size": (
        "write --tp N to split the model between N GPUs, and choose those with CUDA_VISIBLE_DEVICES"
    ),
    "-dp --data-parallel-size --dp --dp-size": "start one server for each copy of the model, each with its own --port",
    "--enable-expert-parallel --enable-ep-moe": "write --ep N, with the value of --tp",
    "--gpu-memory-utilization --mem-fraction-static --kv-cache-memory-bytes": (
        "write --kv-cache-gb N or --kv-cache-tokens N, or leave it out to size the KV cache by the free memory"
    ),
    "-ctk --cache-type-k -ctv --cache-type-v": "write --kv-cache-dtype int8, or leave it out for 16 bits",
    "--slot-save-path --prompt-cache --enable-hierarchical-cache --hicache-storage-backend": (
        "write --kv-cache-dir DIR, which saves and restores prompts by itself"
    ),
    "-b --batch-size -ub --ubatch-size --max-prefill-tokens": "write --chunked-prefill-size N",
    "-tb --threads-batch": "write --threads N, which holds for prompts too",
    "--temp --temperature --top-k --top-p --min-p --repeat-penalty --presence-penalty --frequency-penalty -n "
    "--predict --n-predict --generation-config --override-generation-config --preferred-sampling-params": (
        """write --sampling-defaults '{"temperature": 0.7}', which also takes top_k, top_p, min_p, max_tokens, """
        "repetition_penalty, presence_penalty and frequency_penalty"
    ),
    "-s --seed --random-seed": "leave it out, and send seed in each request",
    "--reasoning": """write --chat-template-kwargs '{"enable_thinking": false}', or true""",
    "--embedding --embeddings --is-embedding --pooling": "write --task embed; the checkpoint declares its pooling",
    "--rerank --reranking": "write --task rerank",
    "--runner --convert": "write --task generate, --task embed or --task rerank",
    "-hff --hf-file -mu --model-url": "give the model as OWNER/REPO:Q4_K_M, or as the path of a GGUF file",
    "--tokenizer --tokenizer-path": "leave it out, and put the tokenizer's files in the model's folder",
    "--download-dir": "set HF_HUB_CACHE to that folder",
    "-hft --hf-token": "set HF_TOKEN",
    "--api-key-file": "set VSGL_API_KEY to the key",
    "--rope-scaling --rope-scale --rope-theta --rope-freq-base --yarn-orig-ctx --hf-overrides "
    "--json-model-override-args --override-kv": "make the change in the config.json of a copy of the model's folder",
    "--speculative-config --speculative-algorithm --speculative-num-steps --speculative-num-draft-tokens --draft-min": (
        "write --speculative-tokens N, and --draft-model MODEL if a model is to make the drafts"
    ),
    "--lora-modules --lora-paths": "write --lora NAME=PATH once for each adapter",
    "--enable-lora --max-loras --max-lora-rank --max-cpu-loras --max-loras-per-batch --lora-backend "
    "--lora-init-without-apply": "leave it out; --lora NAME=PATH is enough, and each request chooses its adapter",
    "--lora-scaled": "write --lora NAME=PATH; an adapter is applied at the scale that it was trained with",
    "--no-mmproj --no-mmproj-auto": "write --mmproj none",
    "-mmu --mmproj-url": "download that file, and give its path with --mmproj",
    "--mmproj-auto --no-mmproj-offload --limit-mm-per-prompt --language-model-only": (
        "leave it out, since the vision tower is found by itself, and takes no memory until the first image comes"
    ),
    "--ssl-keyfile --ssl-certfile --ssl-key-file --ssl-cert-file": "leave it out, and put a proxy with TLS in front",
    "-v --verbose --log-verbose -lv --verbosity --uvicorn-log-level --log-disable --disable-log-stats": (
        "write --log-level debug, info, warning or error"
    ),
}


def advise(flag: str, known: Collection[str]) -> str:
    """Say what to do about a flag that is not one of the `known`."""
    spelled = flag.replace("_", "-")  # vLLM and llama-server take either.
    for flags, advice in ADVICE.items():
        if spelled in flags.split():
            return advice
    if similar := difflib.get_close_matches(spelled, known, n=1, cutoff=0.8):
        return f"there is no such flag; did you mean {similar[0]}?"
    return "there is no such flag; leave it out, or see vsgl-launch --help"
