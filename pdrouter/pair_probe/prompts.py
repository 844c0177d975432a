"""Prompts whose continuation can be read only from their KV: a random list, and its repetition."""

from collections.abc import Iterable
from random import Random
from typing import NamedTuple

# Common nouns, which most vocabularies hold as one token each.
_WORDS = """
apple army baby ball bank bear bell bird boat bone book bread bridge brush cake camp card castle
cat chain chair cheese church city clock cloud coat coffee corn cow crown cup desk doctor dog door
dream drum egg engine eye farm field fire fish flag flower forest fox fruit game garden gate glass
gold grass gun hair hammer hand hat heart hill honey horse house ice iron island jacket key king
knife lake lamp leaf letter lion map market milk mirror money moon mountain mouse music needle nest
night ocean oil orange paper pen piano pig pipe plane pocket queen rain ring river road rock roof
rope rose salt sand school sheep ship shoe silver snake snow soap star stone storm sugar table tea
tiger tower train tree truck wall water wheel window wine wolf wood
"""
# Plain and repeated. Among more random words, a small model loses its place in the list.
_FILLER = "Keep all of that in mind, as it will be needed again very soon\n"
LIST_WORDS = 64  # With the cue, more than one block of 64 tokens.
CUE_WORDS = 12
ANSWER_TOKENS = 8
SHORT_WORDS = LIST_WORDS + CUE_WORDS
# Sliding-window layers hand over only their last blocks. This is three of gpt-oss's windows.
LONG_WORDS = 3 * 128
BEYOND_WINDOW = 256
LONGEST_WINDOW = 1024  # Gemma 3's. A slow worker could not answer a longer prompt in time.


class Recall(NamedTuple):
    prompt: str
    answer: list[str]  # The words that follow the cue in the list.


def long_words(windows: Iterable[int]) -> int:
    """Enough to put the list outside the sliding windows that a worker reports."""
    return max([LONG_WORDS, *(size + BEYOND_WINDOW for size in windows if size <= LONGEST_WINDOW)])


def recall(rng: Random, length: int = SHORT_WORDS) -> Recall:
    """A prompt of up to `length` words, with filler between the list and its cue.

    The cue is from anywhere in the list, so repeated probes lean on different blocks.
    """
    words = rng.sample(_WORDS.split(), LIST_WORDS)
    start = rng.randrange(LIST_WORDS - CUE_WORDS - ANSWER_TOKENS)
    cue, answer = words[start : start + CUE_WORDS], words[start + CUE_WORDS :]
    filler = _FILLER * ((length - SHORT_WORDS) // len(_FILLER.split()))
    return Recall(
        f"List: {' '.join(words)}\n{filler}List: ... {' '.join(cue)}", answer[:ANSWER_TOKENS]
    )


def recall_prompt(rng: Random) -> str:
    return recall(rng).prompt
