"""The connector's half in vLLM's scheduler: who hands off what, and who has room to.

A `request` is vLLM's Request. Room in the wire pool is reserved here and given back only when every
worker has reported, so a worker never finds its pool full.
"""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from kvtransfer.errors import BadHandle
from kvtransfer.handle import Handle
from kvtransfer.params import RemoteKv, read_params, write_params
from kvtransfer.vllm.digest import prompt_digest
from kvtransfer.vllm.metadata import (
    Abandon,
    Expect,
    Fail,
    Finish,
    Load,
    Operation,
    Save,
    Tables,
    Withdraw,
)


@dataclass
class _Prompt:
    request: Any
    num_tokens: int  # That are handed off.
    content: bytes
    cached_tokens: int = 0
    problem: str | None = None  # Why its remote KV cannot be used.


class Room:
    """Tokens of the wire pool, which are taken in whole blocks."""

    def __init__(self, tokens: int, block_size: int) -> None:
        self._block_size = block_size
        self._free = tokens // block_size
        self._taken: dict[str, int] = {}

    def __contains__(self, request_id: str) -> bool:
        return request_id in self._taken

    def fits(self, tokens: int) -> bool:
        return tokens <= self._free * self._block_size

    def take(self, request_id: str, tokens: int) -> None:
        self._taken[request_id] = -(-tokens // self._block_size)
        self._free -= self._taken[request_id]

    def give_back(self, request_id: str) -> None:
        self._free += self._taken.pop(request_id, 0)


class Scheduler:
    """`for_saves` and `for_loads` may be the same room."""

    def __init__(self, for_saves: Room, for_loads: Room, ranks: int, lease_seconds: float) -> None:
        self._for_saves, self._for_loads = for_saves, for_loads
        self._ranks = ranks
        self._lease_seconds = lease_seconds
        self._to_load: dict[str, _Prompt] = {}
        self._loads_in_line: dict[str, Load] = {}
        self._to_save: dict[str, _Prompt] = {}
        # Short prompts may not keep taking the room that this one waits for.
        self._first_in_line: str | None = None
        self._replies: dict[str, dict[str, Any]] = {}
        self._operations: list[Operation] = []

    def arrive(self, request: Any) -> None:
        params = request.kv_transfer_params
        if not isinstance(params, dict):
            request.kv_transfer_params = None  # vLLM's scheduler is about to take it for a dict.
        elif params.get("do_remote_prefill"):
            prompt = self._to_load[request.request_id] = _prompt_of(request)
            try:
                self._operations.append(Expect(request.request_id, read_params(params)))
            except BadHandle as error:
                prompt.problem = f"kv_transfer_params are malformed: {error}"
        elif params.get("do_remote_decode"):
            self._to_save[request.request_id] = _prompt_of(request)

    def tokens_to_load(self, request_id: str, cached_tokens: int) -> int | None:
        """None while a prefill must wait for room in the wire pool."""
        if prompt := self._to_load.get(request_id):
            prompt.cached_tokens = cached_tokens
            return max(prompt.num_tokens - cached_tokens, 0)
        if (prompt := self._to_save.get(request_id)) and request_id not in self._for_saves:
            return 0 if self._may_save(request_id, prompt.num_tokens) else None
        return 0

    def admit(self, request_id: str, tables: Callable[[], Tables], tokens_to_load: int) -> None:
        """vLLM has given the request its blocks. It says so again after a load or a preemption."""
        if prompt := self._to_load.pop(request_id, None):
            self._load(request_id, prompt, tables(), tokens_to_load)
        elif (prompt := self._to_save.get(request_id)) and request_id not in self._for_saves:
            if self._may_save(request_id, prompt.num_tokens):
                self._for_saves.take(request_id, prompt.num_tokens)
            else:  # vLLM does not let a request for prompt logprobs wait. It gets no handle.
                del self._to_save[request_id]
        self._leave_line(request_id)

    def _load(self, request_id: str, prompt: _Prompt, tables: Tables, tokens: int) -> None:
        skip = prompt.cached_tokens
        if not tokens:
            self._operations.append(Abandon(request_id))
        elif prompt.problem or skip + tokens != prompt.num_tokens:
            problem = prompt.problem or "vLLM asked for only a part of the prompt"
            self._operations += [Abandon(request_id), Fail(request_id, problem)]
        else:
            load = Load(request_id, tables, prompt.num_tokens, skip, prompt.content)
            self._loads_in_line[request_id] = load

    def build_metadata(
        self, scheduled: Mapping[str, int], tables_of: Callable[[str], Tables]
    ) -> list[Operation]:
        """For a step that computes `scheduled` more tokens of each request."""
        for request_id, load in list(self._loads_in_line.items()):
            if not self._for_loads.fits(tokens := load.num_tokens - load.skip_tokens):
                break
            self._for_loads.take(request_id, tokens)
            self._operations.append(self._loads_in_line.pop(request_id))
        for request_id in scheduled.keys() & self._to_save.keys():
            prompt = self._to_save[request_id]
            request = prompt.request
            if request.num_computed_tokens + scheduled[request_id] >= request.num_prompt_tokens:
                del self._to_save[request_id]
                save = Save(request_id, tables_of(request_id), prompt.num_tokens, prompt.content)
                self._operations.append(save)
                self._replies[request_id] = {"do_remote_prefill": True}
        operations, self._operations = self._operations, []
        return operations

    def finish(self, request_id: str, answered: bool) -> tuple[bool, dict[str, Any] | None]:
        """Whether vLLM must wait to hear that the request was sent, and the reply's params.

        vLLM asks this before it passes on what the workers said in the same step, and sends the
        reply after. So `offered` may yet have to fill the params in.
        """
        self._leave_line(request_id)
        if self._to_load.pop(request_id, None):
            self._operations.append(Abandon(request_id))
        if self._loads_in_line.pop(request_id, None):
            self._operations.append(Abandon(request_id, awaited=True))
        if self._to_save.pop(request_id, None):
            self.done([request_id])
        if (reply := self._replies.get(request_id)) is None:
            return False, None
        if not answered:
            self._operations.append(Withdraw(request_id))
        self._operations.append(Finish(request_id))
        return True, reply if answered else None

    def offered(self, request_id: str, handles: Mapping[int, Handle | None]) -> None:
        """Every rank's outcome of a Save."""
        reply = self._replies[request_id]
        found = tuple(handle for _, handle in sorted(handles.items()) if handle)
        if len(found) == self._ranks:
            reply |= write_params(RemoteKv(found, self._lease_seconds))
        else:
            reply.clear()
            self._operations.append(Withdraw(request_id))

    def done(self, request_ids: Iterable[str]) -> None:
        """No worker uses the wire pool for these requests any more."""
        for request_id in request_ids:
            self._for_saves.give_back(request_id)
            self._for_loads.give_back(request_id)
            self._replies.pop(request_id, None)

    def _may_save(self, request_id: str, tokens: int) -> bool:
        if self._first_in_line not in (None, request_id):
            return False
        fits = self._for_saves.fits(tokens)
        self._first_in_line = None if fits else request_id
        return fits

    def _leave_line(self, request_id: str) -> None:
        if self._first_in_line == request_id:
            self._first_in_line = None


def _prompt_of(request: Any) -> _Prompt:
    """A decode server computes the last token in any case, for its logits.

    If it were told that it had that token, it could drop the first block of the token's window.
    """
    return _Prompt(request, max(request.num_prompt_tokens - 1, 1), prompt_digest(request))
