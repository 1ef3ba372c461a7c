"""How many tokens a step may hold, so that a long prompt does not stall the streams beside it."""

LEAST_PREFILL = 64  # Fewer would spend the step on reading the weights.


class TokenBudget:
    def __init__(self, ceiling: int, target_seconds: float) -> None:
        self.ceiling, self.target_seconds = ceiling, target_seconds
        self.floor = min(LEAST_PREFILL, ceiling)
        self.tokens = self.floor if target_seconds else ceiling

    def prefill(self, decoding: int) -> int:
        """What is left for prefill after one token for each decoding request."""
        return max(self.tokens - decoding, self.floor)

    def record(self, tokens: int, seconds: float) -> None:
        # A small step is bound by memory, and says little about what a token costs.
        if self.target_seconds and tokens >= self.floor:
            self.tokens = int(min(self.ceiling, tokens * self.target_seconds / seconds))
