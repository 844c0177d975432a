"""Prompts made of common three-letter words.

A space and such a word is one token on the emulated worker, and in most real vocabularies.
"""

from hashlib import shake_128
from typing import NamedTuple

from pdrouter.workloads.request import Request

WORDS = """
act add age ago aid aim air all and ant any app arc are arm art ash ask ate bad bag ban bar bat bay
bed bee beg bet bid big bin bit bow box boy bug bus but buy cab can cap car cat cow cry cup cut dad
dam day den did die dig dim dip dog dot dry due dug ear eat egg ego end era eye fan far fat fed fee
few fig fin fit fix flu fly fog for fox fun fur gap gas gel gem get god got gum gun gut guy gym had
ham has hat hay hen her hid him hip his hit hop hot how hub hug ice ill ink inn ion its jam jar jaw
jet job joy key kid kin kit lab lad lag lap law lay led leg let lid lie lip lit log lot low mad man
map mat may men met mid mix mob mom mud net new nod nor not now nut oak odd off oil old one opt ore
our out owe owl own pad pan pat pay pen per pet pie pig pin pit pod pop pot pub put rag ram ran rat
raw ray red rib rid rim rip rod rot row rub rug run sad sat saw say sea see set she shy sin sir sit
six ski sky son spy sum sun tab tag tan tap tax tea ten the tie tin tip toe ton too top toy try two
use van via war was way
""".split()  # noqa: SIM905
# One for each value of a byte, so that a prompt takes three table look-ups and no Python loop.
_LETTERS = tuple("".join(word[place] for word in WORDS).encode() for place in range(3))


class TokenCalibration(NamedTuple):
    """How an endpoint counts these words."""

    tokens_per_word: float = 1.0
    template_tokens: float = 0.0  # What it adds to every prompt.

    def words_for(self, tokens: int) -> int:
        return max(1, round((tokens - self.template_tokens) / self.tokens_per_word))


def spell(choices: bytes) -> str:
    text = bytearray(b" " * (4 * len(choices)))
    for place, letters in enumerate(_LETTERS, start=1):
        text[place::4] = choices.translate(letters)
    return text.decode()


def prompt_for(request: Request, index: int, seed: str, calibration: TokenCalibration) -> str:
    """Equal block ids give equal text under one seed. `index` makes the rest its own."""
    left = calibration.words_for(request.input_tokens)
    block_words = max(1, round(request.block_tokens / calibration.tokens_per_word))
    parts = []
    for block in request.blocks[: -(-left // block_words)]:
        parts.append(_choose(f"{seed} block {block}", min(left, block_words)))
        left -= len(parts[-1])
    parts.append(_choose(f"{seed} request {index}", left))
    return spell(b"".join(parts))


def _choose(key: str, count: int) -> bytes:
    return shake_128(key.encode()).digest(count)
