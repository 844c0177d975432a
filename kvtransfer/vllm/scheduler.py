"""The connector's half in vLLM's scheduler: who hands off what, and who has room to.

A `request` is vLLM's Request. Room in the wire pool is reserved here and given back only when every
worker has reported, so a worker never finds its pool full.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from kvtransfer.errors import BadHandle
from kvtransfer.handle import Handle
from kvtransfer.params import RemoteKv, read_params, write_params
from kvtransfer.vllm.digest import prompt_digest
from kvtransfer.vllm.metadata import Abandon, Expect, Fail, Finish, Load, Operation, Save, Withdraw


@dataclass
class _Prompt:
    request: Any
    num_tokens: int
    content: bytes
    problem: str | None = None  # Why its remote KV cannot be used.


class Scheduler:
    def __init__(self, block_size: int, pool_blocks: int, ranks: int, lease_seconds: float) -> None:
        self._block_size = block_size
        self._room = pool_blocks
        self._ranks = ranks
        self._lease_seconds = lease_seconds
        self._to_load: dict[str, _Prompt] = {}
        self._to_save: dict[str, _Prompt] = {}
        self._reserved: dict[str, int] = {}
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
            prompt.problem = self._expect(request.request_id, params)
        elif params.get("do_remote_decode"):
            self._to_save[request.request_id] = _prompt_of(request)

    def _expect(self, request_id: str, params: Mapping[str, object]) -> str | None:
        try:
            remote = read_params(params)
        except BadHandle as error:
            return f"kv_transfer_params are malformed: {error}"
        self._operations.append(Expect(request_id, remote))
        if len(remote.handles) == self._ranks:
            return None
        return (
            f"cannot convert between unequal tensor-parallel widths: {len(remote.handles)} at the "
            f"source, {self._ranks} here. Give both the same --tensor-parallel-size"
        )

    def tokens_to_load(self, request_id: str, cached_tokens: int) -> int | None:
        """None while the request must wait for room in the wire pool."""
        if prompt := self._to_load.get(request_id):
            missing = max(prompt.num_tokens - cached_tokens, 0)
            return missing if prompt.problem or self._has_room(request_id, missing) else None
        if (prompt := self._to_save.get(request_id)) and request_id not in self._reserved:
            return 0 if self._has_room(request_id, prompt.num_tokens) else None
        return 0

    def admit(self, request_id: str, blocks: Sequence[int], tokens_to_load: int) -> None:
        """vLLM has given the request `blocks`. It says so again after a load or a preemption."""
        if prompt := self._to_load.pop(request_id, None):
            self._load(request_id, prompt, blocks, tokens_to_load)
        elif (prompt := self._to_save.get(request_id)) and request_id not in self._reserved:
            if self._has_room(request_id, prompt.num_tokens):
                self._reserve(request_id, prompt.num_tokens)
            else:  # vLLM does not let a request for prompt logprobs wait. It gets no handle.
                del self._to_save[request_id]
        self._leave_line(request_id)

    def _load(self, request_id: str, prompt: _Prompt, blocks: Sequence[int], tokens: int) -> None:
        if not tokens:
            self._operations.append(Abandon(request_id))
        elif prompt.problem:
            self._operations += [Abandon(request_id), Fail(request_id, prompt.problem)]
        else:
            self._reserve(request_id, tokens)
            skip = prompt.num_tokens - tokens
            into = blocks[skip // self._block_size : self._blocks_for(prompt.num_tokens)]
            self._operations.append(Load(request_id, list(into), skip, prompt.content))

    def build_metadata(
        self, scheduled: Mapping[str, int], blocks_of: Callable[[str], Sequence[int]]
    ) -> list[Operation]:
        """For a step that computes `scheduled` more tokens of each request."""
        for request_id in scheduled.keys() & self._to_save.keys():
            prompt = self._to_save[request_id]
            if prompt.request.num_computed_tokens + scheduled[request_id] >= prompt.num_tokens:
                del self._to_save[request_id]
                blocks = list(blocks_of(request_id)[: self._blocks_for(prompt.num_tokens)])
                self._operations.append(Save(request_id, blocks, prompt.num_tokens, prompt.content))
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
            self._room += self._reserved.pop(request_id, 0)
            self._replies.pop(request_id, None)

    def _has_room(self, request_id: str, tokens: int) -> bool:
        if self._first_in_line not in (None, request_id):
            return False
        fits = self._blocks_for(tokens) <= self._room
        self._first_in_line = None if fits else request_id
        return fits

    def _leave_line(self, request_id: str) -> None:
        if self._first_in_line == request_id:
            self._first_in_line = None

    def _reserve(self, request_id: str, tokens: int) -> None:
        self._reserved[request_id] = self._blocks_for(tokens)
        self._room -= self._reserved[request_id]

    def _blocks_for(self, tokens: int) -> int:
        return -(-tokens // self._block_size)


def _prompt_of(request: Any) -> _Prompt:
    return _Prompt(request, request.num_prompt_tokens, prompt_digest(request))
