"""The tokens of one request, as its attempts tell of them.

A whole answer has the engine's own `usage`. One that is cut short has what was known by then. Work
that a fault made a worker repeat is counted once, and the cache hit is the first attempt's.
"""

from pdrouter.gateway.protocol.usage import Counts, Usage, prompt_tokens_in


class Meter:
    prompt: int | None = None
    cached: int | None = None
    prefill_reply = b""  # Read only if nothing else tells the prompt's length, as it can be long.
    is_final = False
    _output = 0
    _output_is_exact = True

    def note_prompt(self, prompt: int | None, cached: int | None = None) -> None:
        """Some engines open a stream with zeros."""
        if prompt != 0:
            self.prompt = self.prompt or prompt
            self.cached = cached if self.cached is None else self.cached

    def note_output(self, tokens: int, is_exact: bool) -> None:
        """All that a leg has reached. A continuation may first repeat some."""
        if not self.is_final and tokens >= self._output:
            self._output, self._output_is_exact = tokens, is_exact

    def note_final(self, counts: Counts) -> None:
        self.prompt = counts.prompt or self.prompt
        self.cached = self.cached if counts.cached is None else counts.cached
        if counts.output is not None:
            self._output, self._output_is_exact, self.is_final = counts.output, True, True

    def usage(self, prompt_estimate: int, counts_prompt: bool) -> Usage:
        if not counts_prompt:
            return Usage(0, 0, self._output, not self._output_is_exact)
        told = self.prompt or prompt_tokens_in(self.prefill_reply)
        prompt, estimated = told or prompt_estimate, not (told and self._output_is_exact)
        return Usage(prompt, min(self.cached or 0, prompt), self._output, estimated)
