from collections import Counter

import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

from pdrouter.worker.engine.blocks import BlockAllocator
from pdrouter.worker.engine.scheduler import Phase, Scheduler, Sequence

BLOCKS = 8
MAX_RUNNING = 4
FULL = 1000  # A window that no sequence leaves.


class Engine(RuleBasedStateMachine):
    """Drives a scheduler over a pool whose slots hold the text that their KV stands for.

    There is a layer of full attention, and one for each window.
    """

    @initialize(
        block_size=st.integers(1, 4),
        budget=st.integers(1, 9),
        windows=st.sets(st.integers(1, 9), max_size=2),
    )
    def start(self, block_size, budget, windows):
        self.size, self.budget, self.layers = block_size, budget, [FULL, *windows]
        self.scheduler = Scheduler(BLOCKS, block_size, MAX_RUNNING, budget, windows=windows)
        self.pool = {}
        self.final_length = {}
        self.holds = set()
        self.step = None

    def slot(self, blocks, position):
        return blocks[position // self.size], position % self.size

    def write(self, sequence, blocks, start, end, pulled=False):
        users = Counter(block for other in self.final_length for block in other.blocks)
        for position in range(start, end):
            slot = self.slot(blocks, position)
            assert users[slot[0]] <= 1, "wrote to a shared block"
            kv = sequence.salt, sequence.tokens[: position + 1]
            sent = (window for window in self.layers if not pulled or position >= end - window)
            self.pool[slot] = dict.fromkeys(sent, kv)

    def check_kv(self, sequence, blocks, last):
        """What the token at `last` attends to, but for itself."""
        for window in self.layers:
            for position in range(max(last + 1 - window, 0), last):
                wanted = sequence.salt, sequence.tokens[: position + 1]
                assert self.pool[self.slot(blocks, position)].get(window) == wanted

    def in_phase(self, *phases):
        return [sequence for sequence in self.final_length if sequence.phase in phases]

    @rule(
        tokens=st.lists(st.sampled_from([0, 0, 0, 1]), min_size=1, max_size=20),
        answer=st.integers(1, 20),
        salt=st.sampled_from(["", "", "other"]),
        expects_kv=st.booleans(),
        holds=st.booleans(),
    )
    def arrive(self, tokens, answer, salt, expects_kv, holds):
        capacity = BLOCKS * self.size
        sequence = Sequence(tokens[: capacity - 1], salt=salt, expects_kv=expects_kv)
        self.final_length[sequence] = min(sequence.prompt_length + answer, capacity)
        if holds:
            self.holds.add(sequence)
        self.scheduler.add(sequence)

    @rule(turns=st.integers(1, 12))
    def advance(self, turns):
        for _ in range(turns):
            self.end_step() if self.step else self.begin_step()

    def begin_step(self):
        self.step = self.scheduler.plan().chunks
        assert sum(c.end - c.start for c in self.step if not c.samples) <= self.budget
        assert len(self.step) <= MAX_RUNNING
        for chunk in self.step:
            assert chunk.samples == (chunk.end == len(chunk.sequence.tokens))
            assert not chunk.samples or chunk.end - chunk.start == 1

    def end_step(self):
        chunks, self.step = self.step, None
        for chunk in chunks:
            self.check_kv(chunk.sequence, chunk.blocks, chunk.start)
            self.write(chunk.sequence, chunk.blocks, chunk.start, chunk.end)
        self.scheduler.computed(chunks)
        for sequence in (c.sequence for c in chunks if c.samples):
            if sequence.phase is Phase.RUNNING:
                sequence.tokens.append(0)
                if len(sequence.tokens) == self.final_length[sequence]:
                    end = self.scheduler.hold if sequence in self.holds else self.scheduler.finish
                    end(sequence)

    @precondition(lambda self: self.in_phase(Phase.RECEIVING))
    @rule(data=st.data(), succeeds=st.booleans())
    def end_transfer(self, data, succeeds):
        sequence = data.draw(st.sampled_from(self.in_phase(Phase.RECEIVING)))
        self.transfer(sequence, succeeds)

    def transfer(self, sequence, succeeds):
        self.write(
            sequence, sequence.blocks, sequence.computed, sequence.prompt_length, pulled=True
        )
        if succeeds:
            self.scheduler.received(sequence)
            return
        for position in range(sequence.computed, sequence.prompt_length):
            self.pool[self.slot(sequence.blocks, position)] = {}
        self.scheduler.compute_locally(sequence)

    @precondition(lambda self: self.final_length)
    @rule(data=st.data())
    def finish_any(self, data):
        self.scheduler.finish(data.draw(st.sampled_from(list(self.final_length))))

    @invariant()
    def blocks_are_accounted_for(self):
        allocator = self.scheduler.allocator
        owned = {block for sequence in self.final_length for block in sequence.blocks}
        assert allocator.used == len(owned) == BLOCKS - allocator.available
        unfinished = self.in_phase(Phase.WAITING, Phase.RECEIVING, Phase.RUNNING)
        assert self.scheduler.queued + self.scheduler.batched == len(unfinished)

    @invariant()
    def held_kv_stays_intact(self):
        for sequence in self.in_phase(Phase.HELD):
            assert len(sequence.blocks) == -(-sequence.prompt_length // self.size)
            self.check_kv(sequence, sequence.blocks, sequence.prompt_length - 1)
            self.check_kv(sequence, sequence.blocks, sequence.prompt_length)

    def teardown(self):
        """Whatever happened, everything finishes and every block comes back."""
        if not hasattr(self, "scheduler"):
            return
        for _ in range(200 * (len(self.final_length) + 1)):
            for sequence in self.in_phase(Phase.RECEIVING):
                self.transfer(sequence, succeeds=True)
            for sequence in self.in_phase(Phase.HELD):
                self.scheduler.finish(sequence)
            if not self.in_phase(Phase.WAITING, Phase.RUNNING):
                break
            self.advance(1)
        assert self.in_phase(Phase.DONE) == list(self.final_length)
        assert self.scheduler.allocator.available == BLOCKS


TestAnyOrderOfEvents = Engine.TestCase
TestAnyOrderOfEvents.settings = settings(max_examples=150, stateful_step_count=40)


def run_prompt(scheduler, tokens, arrives=True, **options):
    sequence = Sequence(tokens, **options)
    scheduler.add(sequence)
    spans = []
    while sequence.computed < len(tokens):
        plan = scheduler.plan()
        if sequence.phase is Phase.RECEIVING:
            (scheduler.received if arrives else scheduler.compute_locally)(sequence)
        spans += [(chunk.start, chunk.end) for chunk in plan.chunks]
        scheduler.computed(plan.chunks)
    scheduler.finish(sequence)
    return spans


@pytest.mark.parametrize(
    ("before", "length", "options", "spans"),
    [
        pytest.param(0, 1, {}, [(0, 1)], id="one-token"),
        pytest.param(0, 12, {}, [(0, 5), (5, 10), (10, 11), (11, 12)], id="chunked"),
        pytest.param(9, 12, {}, [(8, 11), (11, 12)], id="cached-prefix"),
        pytest.param(8, 8, {}, [(4, 7), (7, 8)], id="last-block-is-never-shared"),
        pytest.param(9, 6, {"salt": "x"}, [(0, 5), (5, 6)], id="salt-shares-nothing"),
        pytest.param(0, 12, {"expects_kv": True}, [(11, 12)], id="received"),
    ],
)
def test_what_is_computed(before, length, options, spans):
    scheduler = Scheduler(BLOCKS, 4, MAX_RUNNING, 5)
    if before:
        run_prompt(scheduler, list(range(before)))
    assert run_prompt(scheduler, list(range(length)), **options) == spans


@pytest.mark.parametrize(
    ("tokens", "options", "cached", "first_computed"),
    [
        pytest.param(range(15), {}, 12, 12, id="goes-on-from-the-window"),
        pytest.param(range(7), {}, 0, 0, id="window-was-never-sent"),
        pytest.param(range(11), {}, 0, 0, id="window-was-sent-in-part"),
        pytest.param([*range(6), *[0] * 6], {"expects_kv": True}, 6, 11, id="window-will-be-sent"),
        pytest.param(
            [*range(6), *[0] * 6], {"expects_kv": True, "arrives": False}, 6, 0, id="pull-fails"
        ),
    ],
)
def test_a_pulled_prompt_is_reused_only_with_its_window(tokens, options, cached, first_computed):
    scheduler = Scheduler(16, 2, MAX_RUNNING, 50, windows=[4])
    run_prompt(scheduler, list(range(12)), expects_kv=True)  # Its window is tokens 8 to 11.
    assert run_prompt(scheduler, list(tokens), **options)[0][0] == first_computed
    assert scheduler.totals.cache_hits == cached


def test_computed_blocks_replace_partial_ones_in_the_cache():
    scheduler = Scheduler(16, 2, MAX_RUNNING, 50, windows=[4])
    run_prompt(scheduler, list(range(12)), expects_kv=True)
    assert [run_prompt(scheduler, list(range(7)))[0][0] for _ in range(2)] == [0, 6]
    assert scheduler.allocator.available == 16


def test_transfers_from_a_frozen_sender_keep_nobody_out_of_the_batch():
    scheduler = Scheduler(16, 4, max_running=1, prefill_budget=5)
    *frozen, first, second = (Sequence([token, 0], expects_kv=True) for token in range(5))
    for sequence in *frozen, first, second:
        scheduler.add(sequence)
    scheduler.plan()
    scheduler.received(first)
    scheduler.received(second)
    for sequence in first, second:
        assert [chunk.sequence for chunk in scheduler.plan().chunks] == [sequence]
        scheduler.finish(sequence)


def test_the_newest_sequence_is_preempted():
    scheduler = Scheduler(3, 2, MAX_RUNNING, 8)
    old, new = Sequence([1]), Sequence([2])
    scheduler.add(old)
    scheduler.add(new)
    for _ in range(3):
        chunks = scheduler.plan().chunks
        scheduler.computed(chunks)
        for chunk in chunks:
            chunk.sequence.tokens.append(0)
    assert (old.phase, new.phase) == (Phase.RUNNING, Phase.WAITING)
    assert scheduler.totals.preemptions == 1


def test_eviction_takes_the_end_of_the_least_recently_used_prefix():
    allocator = BlockAllocator(4)
    first, second = [b"a", b"ab"], [b"c", b"cd"]
    for hashes in (first, second):
        blocks = allocator.acquire([], 2)
        for block, digest in zip(blocks, hashes, strict=True):
            allocator.publish(block, digest)
        allocator.release(blocks)
    allocator.release(allocator.acquire(allocator.cached_prefix(first), 0))
    allocator.acquire([], 1)
    assert (allocator.cached_prefix(first), allocator.cached_prefix(second)) == ([0, 1], [2])
