"""With a step target that no step can meet, every long chunk takes several steps."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from support.checkpoints import HYBRID_MOE, write_checkpoint
from support.oracle import TOLERANCE, random_tokens, reference_logits
from support.servers import ENDLESS, assert_settles, wait_until
from vsgl import Engine, SamplingParams

GREEDY = SamplingParams(max_tokens=4, temperature=0, ignore_eos=True, logprobs=0)
LAYERS = {"num_hidden_layers": 5, "layer_types": [*["linear_attention", "full_attention"] * 2, "full_attention"]}


@pytest.mark.slow
def test_ranks_pause_and_resume_a_hybrid_moe_beside_other_requests_and_no_bit_changes(tmp_path):
    folder = write_checkpoint(tmp_path, **HYBRID_MOE | LAYERS, max_position_embeddings=50_000)
    prompt = random_tokens(180, seed=0)
    with Engine(folder, tp=2, ep=2, dtype="float32", step_target_ms=0.001, kv_cache_tokens=50_000) as engine:
        engine.generate(prompt, SamplingParams(max_tokens=1))
        # The last layer routes one token of each chunk. A step has time for 64 tokens, yet there was only one chunk.
        assert sum(engine.get_stats().expert_load) == 3 * (4 * len(prompt) + 1)

        engine.flush_cache()
        (plain,) = engine.generate(prompt, GREEDY.model_copy(update={"prompt_logprobs": 0})).outputs  # Not layered.
        logits = reference_logits(folder, prompt + plain.token_ids)[len(prompt) - 1 : -1]
        expected = logits.log_softmax(-1)[range(4), plain.token_ids]
        assert [entry.logprob for entry in plain.logprobs] == pytest.approx(expected.tolist(), abs=TOLERANCE)

        engine.flush_cache()
        stream = engine.stream("hello", ENDLESS)
        next(stream)
        with ThreadPoolExecutor() as pool:
            long = pool.submit(engine.generate, random_tokens(20_000, seed=1), GREEDY, "long")
            wait_until(lambda: engine.get_stats().requests_running == 2)
            assert engine.generate(prompt, GREEDY).outputs == [plain]
            engine.abort("long")
            assert long.result().outputs[0].finish_reason == "abort"
        stream.close()
        again = engine.generate(prompt, GREEDY)
        assert again.cached_tokens == 176 and again.outputs == [plain]
        assert_settles(engine)
