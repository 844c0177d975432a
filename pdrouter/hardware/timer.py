"""The time of one engine step. The simulator's inner loop calls it, so it holds only floats."""

from math import expm1, log

GRAPH_TOKENS = 512  # vLLM replays a captured graph for a step up to this size.
LEAST_SKEW = 1e-8  # Even routing is the limit of a formula that divides by the skew.


class StepTimer:
    """Rates are those of all the worker's accelerators together. The defaults cost no time."""

    def __init__(self) -> None:
        self.step_ms = 0.0
        self.prefill_token_ms = 0.0
        self.decode_token_ms = 0.0
        self.context_token_ms = 0.0
        self.attention_pair_ms = 0.0
        self.flops_per_s = 1.0
        self.bytes_per_s = 1.0
        self.token_flops = 0.0
        self.weight_bytes = 0.0
        self.exposed = 0.0
        self.launch_seconds = 0.0
        # Attention that shares a roof with the weights, as in a version 1 `roofline`.
        self.pair_flops = 0.0
        self.context_bytes = 0.0
        self.expert_token_seconds = 0.0
        self.expert_read_seconds = 0.0  # Of all the experts.
        self.expert_growth = 0.0
        self.expert_power = 0.0
        self.window_tokens = 0
        self.window_pair_seconds = 0.0
        self.window_context_seconds = 0.0

    def add_token_ms(self, ms: float) -> None:
        self.prefill_token_ms += ms
        self.decode_token_ms += ms

    def route(self, picked: float, skew: float) -> None:
        """A token picks that share of the experts, whose popularity has a gamma distribution.

        Then n tokens leave (1 + growth * n) ** power of them unread.
        """
        skew = max(skew, LEAST_SKEW)
        self.expert_power = -1 / skew
        self.expert_growth = expm1(-skew * log(max(1 - picked, 1e-12)))

    def seconds(
        self, prefill_tokens: int, decode_tokens: int, context_tokens: int, attention_pairs: int
    ) -> float:
        tokens = prefill_tokens + decode_tokens
        total = (
            self.step_ms
            + self.prefill_token_ms * prefill_tokens
            + self.decode_token_ms * decode_tokens
            + self.context_token_ms * context_tokens
            + self.attention_pair_ms * attention_pairs
        ) / 1000
        work = (self.token_flops * tokens + self.pair_flops * attention_pairs) / self.flops_per_s
        read = (self.weight_bytes + self.context_bytes * context_tokens) / self.bytes_per_s
        total += work + self.exposed * read if work > read else read + self.exposed * work
        if self.expert_read_seconds > 0.0:
            work = self.expert_token_seconds * tokens
            unread: float = (1.0 + self.expert_growth * tokens) ** self.expert_power
            read = self.expert_read_seconds * (1.0 - unread)
            total += work + self.exposed * read if work > read else read + self.exposed * work
        if self.window_tokens > 0:
            pairs = self.window_tokens * tokens
            seen = self.window_tokens * decode_tokens + prefill_tokens
            total += self.window_pair_seconds * (
                pairs if pairs < attention_pairs else attention_pairs
            ) + self.window_context_seconds * (seen if seen < context_tokens else context_tokens)
        if total < self.launch_seconds and prefill_tokens > GRAPH_TOKENS:
            return self.launch_seconds
        return total


class SpeculativeTimer(StepTimer):
    """Engines advance a sequence by one token a step, so this gives the time for each token.

    A real step verifies every draft, and its decoding is shared among the tokens that pass.
    """

    def __init__(self, draft_tokens: int, tokens_a_step: float) -> None:
        super().__init__()
        self.verified = 1 + draft_tokens
        self.saved = 1 - 1 / tokens_a_step

    def seconds(
        self, prefill_tokens: int, decode_tokens: int, context_tokens: int, attention_pairs: int
    ) -> float:
        tokens, context = decode_tokens * self.verified, max(0, context_tokens - prefill_tokens)
        if not tokens:
            return super().seconds(prefill_tokens, 0, context_tokens, attention_pairs)
        pairs = attention_pairs + context * (self.verified - 1)
        whole = super().seconds(prefill_tokens, tokens, context_tokens, pairs)
        decoding = super().seconds(0, tokens, context, min(pairs, context * self.verified))
        return whole - self.saved * decoding
