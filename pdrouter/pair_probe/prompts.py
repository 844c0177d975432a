"""Prompts whose continuation can be read only from their KV: a random list, and its repetition."""

from random import Random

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
LIST_WORDS = 64  # With the cue, more than one block of 64 tokens.
CUE_WORDS = 12
ANSWER_TOKENS = 8


def recall_prompt(rng: Random) -> str:
    """The cue is from anywhere in the list, so repeated probes lean on different blocks."""
    words = rng.sample(_WORDS.split(), LIST_WORDS)
    start = rng.randrange(LIST_WORDS - CUE_WORDS - ANSWER_TOKENS)
    cue = words[start : start + CUE_WORDS]
    return f"List: {' '.join(words)}\nList: ... {' '.join(cue)}"
