"""The emulated worker's documents and tool calls, which depend on the text before them."""

import json
from collections.abc import Callable, Iterator
from random import Random

from pdrouter.worker.emulated import language
from pdrouter.worker.emulated.schemas import Compiler, Maker, Unfollowable
from pdrouter.worker.engine.grammar import Form
from pdrouter.worker.engine.markup import call_text


class ToyGrammar:
    def __init__(self, write: Callable[[Random], str]) -> None:
        self._write = write
        self._tokens: Iterator[int] | None = None

    def fresh(self) -> "ToyGrammar":
        return ToyGrammar(self._write)

    def next_token(self, digest: int) -> int:
        if self._tokens is None:
            self._tokens = iter(language.encode(self._write(Random(digest))))
        return next(self._tokens, language.END)


def compile_form(form: Form, in_reasoning: bool) -> ToyGrammar:
    """The runner asks for no token while it reasons, so `in_reasoning` changes nothing."""
    compiler = Compiler()
    if form.schema is not None:
        make = compiler.compile(form.schema)
        return ToyGrammar(lambda random: json.dumps(make(random)))
    makers: dict[str, Maker] = {}
    for name, parameters in form.functions.items():
        try:
            makers[name] = compiler.compile(parameters)
        except Unfollowable as error:
            problem = error
    if not makers:
        raise problem

    def write(random: Random) -> str:
        count = random.randint(1, min(len(makers), 2 if form.several_calls else 1))
        names = random.sample(list(makers), count)
        return "".join(call_text(name, json.dumps(makers[name](random))) for name in names)

    return ToyGrammar(write)
