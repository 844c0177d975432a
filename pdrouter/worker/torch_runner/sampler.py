"""Chooses each sequence's next token from its logits."""

from hashlib import blake2b
from typing import cast

import torch
from torch import Tensor

from pdrouter.worker.engine.sampling import Sample, Sampling
from pdrouter.worker.engine.scheduler import Sequence
from pdrouter.worker.torch_runner.grammar import TokenGrammar

GREEDY_BELOW = 1e-5
LOWEST_LOGPROB = -9999.0  # JSON has no infinity.
LIKELY_NUCLEUS = 512  # Sorting this many is much cheaper than sorting the vocabulary.


def sample(logits: Tensor, sequences: list[Sequence]) -> list[Sample]:
    rows = logits.float().cpu().nan_to_num_(nan=-1e30, posinf=1e30, neginf=-1e30)
    return [_sample_row(row, sequence) for row, sequence in zip(rows, sequences, strict=True)]


def _sample_row(logits: Tensor, sequence: Sequence) -> Sample:
    sampling = sequence.sampling
    adjusted = _adjusted(logits, sequence)
    grammar = cast(TokenGrammar | None, sampling.grammar)
    if grammar:
        grammar.forbid(adjusted)
    if sampling.temperature < GREEDY_BELOW:
        token = int(adjusted.numpy().argmax())
    else:
        token = _draw(adjusted, sampling, _uniform(sampling.seed, len(sequence.tokens)))
    if grammar and (failure := grammar.accept(token)):
        return Sample(token, failure=f"the answer cannot be held to its schema: {failure}")
    if sampling.logprobs is None:
        return Sample(token)
    # The model's own distribution, before penalties and temperature, as vLLM reports it.
    logprobs = logits.log_softmax(0).clamp_(min=LOWEST_LOGPROB)
    best, tokens = logprobs.topk(min(sampling.logprobs, len(logprobs)))
    return Sample(
        token, float(logprobs[token]), tuple(zip(tokens.tolist(), best.tolist(), strict=True))
    )


def _adjusted(logits: Tensor, sequence: Sequence) -> Tensor:
    sampling = sequence.sampling
    logits = logits.clone()
    if sampling.logit_bias:
        logits[list(sampling.logit_bias)] += torch.tensor(list(sampling.logit_bias.values()))
    if (penalty := sampling.repetition_penalty) != 1:
        seen = torch.tensor(sequence.tokens[:])
        own = logits[seen]
        logits[seen] = torch.where(own > 0, own / penalty, own * penalty)
    if (sampling.presence_penalty or sampling.frequency_penalty) and sequence.generated:
        answer = torch.tensor(sequence.tokens[sequence.prompt_length :])
        counts = torch.bincount(answer, minlength=len(logits))
        logits -= sampling.frequency_penalty * counts + sampling.presence_penalty * (counts > 0)
    if sequence.generated < sampling.min_tokens and sampling.end_tokens:
        logits[list(sampling.end_tokens)] = -1e30
    return logits


def _uniform(seed: int, position: int) -> float:
    """A function of the seed and the position alone, so batching and handoffs cannot change it."""
    digest = blake2b(b"%x %x" % (seed, position), digest_size=6).digest()
    return int.from_bytes(digest) / (1 << 48)


def _draw(logits: Tensor, sampling: Sampling, uniform: float) -> int:
    weights = ((logits - logits.max()) / sampling.temperature).exp_()  # The likeliest has 1.
    if sampling.min_p:
        weights[weights < sampling.min_p] = 0
    if 0 < sampling.top_k < len(weights):
        kept, tokens = weights.topk(sampling.top_k)
        weights = torch.zeros_like(weights).index_put_((tokens,), kept)
    if sampling.top_p < 1:
        weights[weights < _nucleus_floor(weights, sampling.top_p)] = 0
    cumulative = weights.cumsum(0, dtype=torch.float64)
    return int(torch.searchsorted(cumulative, uniform * cumulative[-1], right=True))


def _nucleus_floor(weights: Tensor, top_p: float) -> Tensor:
    """The least weight among the fewest tokens that make up `top_p` of the total."""
    wanted = top_p * weights.sum(dtype=torch.float64)
    best = weights.topk(min(LIKELY_NUCLEUS, len(weights))).values
    if best.sum(dtype=torch.float64) < wanted:
        best = weights.sort(descending=True).values
    last = int(torch.searchsorted(best.cumsum(0, dtype=torch.float64), wanted))
    return best[min(last, len(best) - 1)]
