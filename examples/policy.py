"""A scheduling policy of your own. To serve with it: vsgl-launch --schedule-policy examples/policy.py:ShortestFirst"""

import argparse

from vsgl import Engine, SamplingParams


class ShortestFirst:
    def order(self, waiting, running):
        """The shortest answer first. One that 20 others have overtaken goes to the front, so that none starves."""
        return sorted(waiting, key=lambda request: (request.overtaken < 20, request.max_tokens))


if __name__ == "__main__":  # The scheduler process runs this file too.
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    with Engine(parser.parse_args().model, schedule_policy=f"{__file__}:ShortestFirst", max_concurrent=1) as engine:
        params = [SamplingParams(max_tokens=length, ignore_eos=True) for length in (100, 30, 20, 10)]
        outputs = engine.generate_batch(["Once upon a time"] * 4, params, progress=False)
        outputs.sort(key=lambda output: output.metrics.finish_time)
        print("Answers ended in this order of length:", [len(output.outputs[0].token_ids) for output in outputs])
