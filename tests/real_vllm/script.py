"""All that the tiny models can say. `<<a/b>>` is a choice, which a sampled answer makes anew."""

import re
from typing import NamedTuple

CHOICE = re.compile(r"<<(.*?)/(.*?)>>", re.DOTALL)


class Turn(NamedTuple):
    reasoning: str = ""
    text: str = ""
    calls: tuple[tuple[str, str], ...] = ()


NOTE = '{"path": "<<notes/diary>>.txt", "text": "Buy <<bread/rice>>, then \\"<<milk/tea>>\\"."}'
WEATHER = '{"city": "<<Paris/Rome>>", "days": <<3/5>>}'
SCRIPT = {
    "Describe a heron.": Turn(
        text="A <<grey/blue>> heron 🦩 waits by the <<river/lake>>.\n\nIt eats <<fish/frogs>> "
        "at <<dawn/dusk>>, and 1 < 2 of them <<fly/swim>> away."
    ),
    "Is seven prime?": Turn(
        "Try <<two/three>> first: no luck 🦩.\nThen <<five/four>> fails <<too/as well>>.",
        "Yes, seven is <<prime/indivisible>>, since <<nothing/no number>> below divides it.",
    ),
    "Write my list down.": Turn(
        "They want <<one/some>> file with <<groceries/errands>> inside.",
        "Saving <<your/that>> list now.",
        (("write", NOTE), ("weather", WEATHER)),
    ),
    "Will it rain?": Turn("Only <<a/the>> forecast <<knows/tells>>.", "", (("weather", WEATHER),)),
    "Name an animal.": Turn(
        "Pick <<something/anything>> small and <<quick/shy>>.",
        '{"name": "<<red fox/sea otter>>", "legs": 4, '
        '"foods": ["<<mice/crabs>>", "<<eggs/kelp>>"]}',
    ),
}


def turn_for(question, is_harmony):
    """gpt-oss ends its turn at its first call."""
    turn = SCRIPT[question]
    return turn._replace(calls=turn.calls[:1]) if is_harmony else turn


def pattern(text):
    """Matches each way to say it."""
    pieces = map(re.escape, CHOICE.split(text))
    return "".join(("{}", "(?:{}|", "{})")[at % 3].format(piece) for at, piece in enumerate(pieces))
