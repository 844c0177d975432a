"""A request without its text, and how it fared."""

from collections.abc import Callable, Sequence

from msgspec import Struct

BLOCK_TOKENS = 512  # The usual size of a block, and the largest.
FINEST_BLOCK_TOKENS = 16  # As vLLM's.
BLOCKS_A_PROMPT = 32  # At most, on average, below BLOCK_TOKENS. Each costs the simulator time.
UNFINISHED = "unfinished"  # The error of a request that had not ended when its run did.
MAX_REQUESTS = 2_000_000  # In one workload.
MAX_TOKENS = 10_000_000  # In one prompt, or one answer.
MAX_PRIORITY = 1_000_000
MAX_PAUSE_SECONDS = 60.0  # Between a session's turns. People pause for hours, and a run cannot.


class Request(Struct, frozen=True, gc=False):
    at: float  # Seconds from the start, or from the end of the answer that it follows.
    input_tokens: int
    output_tokens: int
    # One id for each `block_tokens` of the prompt. Equal ids mean equal text up to there.
    # Tokens beyond the listed blocks are shared with no other request. Blocks beyond the prompt
    # are of the answer, which a later prompt quotes.
    blocks: tuple[int, ...] = ()
    follows: int | None = None  # The index of the turn before it, which is a lower one.
    priority: int = 0  # Lower is more urgent.
    block_tokens: int = BLOCK_TOKENS  # The same for all the requests of a workload.
    flex: bool = False  # Background work.
    # Only the simulator reads the rest.
    streamed: bool = True
    tenant: str = ""
    session: str = ""
    cuts: tuple[int, ...] = ()  # After how many blocks the gateway hashed it, if not after each.

    @property
    def whole_blocks(self) -> tuple[int, ...]:
        """An engine caches no partial block."""
        return self.blocks[: self.input_tokens // self.block_tokens]

    @property
    def kept_blocks(self) -> tuple[int, ...]:
        """Those that an engine caches once it has answered."""
        has_answer = (len(self.blocks) - 1) * self.block_tokens >= self.input_tokens
        return self.blocks if has_answer else self.whole_blocks


def block_tokens_for(
    mean_prompt: float, finest: int = FINEST_BLOCK_TOKENS, most: int = BLOCKS_A_PROMPT
) -> int:
    """The finest size, doubled while a prompt would have many blocks."""
    while finest * most < mean_prompt:
        finest *= 2
    return min(finest, BLOCK_TOKENS)


class Timing(Struct):
    """Times are seconds from the start of the run, simulated or real."""

    due: float  # When it was to be sent. Latency counts from here.
    input_tokens: int
    output_tokens: int = 0
    cached_tokens: int = 0
    first_token: float | None = None
    ended: float = 0.0
    error: str = ""  # Empty for a complete answer.
    prefill: str = ""  # The workers' names, where known. They are equal for a whole placement.
    decode: str = ""
    hidden_tokens: int = 0  # Of `output_tokens`: reasoning that came, unseen, before the first.
    gpu_seconds: float = 0.0  # Billed to its tenant, in a simulation.
    tenant: str = ""  # Likewise.
    flex: bool = False  # No latency limit applies to it.

    @property
    def ttft(self) -> float | None:
        return None if self.first_token is None else self.first_token - self.due

    @property
    def tpot(self) -> float | None:
        """The mean gap between tokens."""
        gaps = self.output_tokens - self.hidden_tokens - 1
        if self.first_token is None or gaps < 1:
            return None
        return (self.ended - self.first_token) / gaps


# Sees each request as it ends, with its index. True ends the run.
Stop = Callable[[int, Timing], bool]


def sessions_of(requests: Sequence[Request]) -> tuple[list[int], dict[int, list[int]]]:
    """The indexes of the requests that open a session, and of those that follow each request."""
    openers: list[int] = []
    followers: dict[int, list[int]] = {}
    for index, request in enumerate(requests):
        turns = openers if request.follows is None else followers.setdefault(request.follows, [])
        turns.append(index)
    return openers, followers
