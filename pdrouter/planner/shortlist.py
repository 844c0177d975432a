"""Goes through roles, ratios and widths, and keeps those whose estimates are best."""

import heapq
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, product

from pdrouter.planner.arrangement import Arrangement, WorkerGroup
from pdrouter.planner.estimate import Estimator
from pdrouter.planner.inventory import AcceleratorGroup
from pdrouter.routing.types import Mode, Role

MAX_RATIOS = 32  # Ways to divide one kind between prefill and decode.
MANY_KINDS = 3  # With more, only each kind's best width for a role is tried.
WORTH_A_TRY = 0.8  # Of the best estimate.

Groups = tuple[WorkerGroup, ...]


def shortlist(
    inventory: Sequence[AcceleratorGroup], estimator: Estimator, size: int
) -> list[Arrangement]:
    """Up to `size` that serve whole and `size` that split, and any mix that would beat them."""
    widths = 3 if len(inventory) <= MANY_KINDS else 1
    wholes = product(*(_all_in(hardware, Role.BOTH, estimator, widths) for hardware in inventory))
    splits: dict[Mode, list[Groups]] = {Mode.SPLIT: [], Mode.AUTO: []}
    for groups in _splits(inventory, estimator, min(2, widths)):
        some_whole = any(group.role is Role.BOTH for group in groups)
        splits[Mode.AUTO if some_whole else Mode.SPLIT].append(groups)
    chosen = [Arrangement(groups, Mode.WHOLE) for groups in _best(wholes, estimator, size)]
    chosen += [Arrangement(g, Mode.SPLIT) for g in _best(splits[Mode.SPLIT], estimator, size)]
    leader = max(estimator.rate(arrangement.groups) for arrangement in chosen)
    hybrids = _best(splits[Mode.AUTO], estimator, 1)
    return chosen + [Arrangement(g, Mode.AUTO) for g in hybrids if estimator.rate(g) > leader]


def _best(candidates: Iterable[Groups], estimator: Estimator, size: int) -> list[Groups]:
    best = heapq.nlargest(size, candidates, key=estimator.rate)
    return [g for g in best if estimator.rate(g) >= WORTH_A_TRY * estimator.rate(best[0])]


def _widths(hardware: AcceleratorGroup, role: Role, estimator: Estimator, count: int) -> list[int]:
    def total(width: int) -> float:
        return hardware.gpus // width * estimator.worker_rate(hardware, role, width)

    return heapq.nlargest(count, hardware.profiles, key=total)


def _all_in(
    hardware: AcceleratorGroup, role: Role, estimator: Estimator, widths: int
) -> list[WorkerGroup]:
    best = _widths(hardware, role, estimator, widths)
    return [WorkerGroup(hardware, role, width, hardware.gpus // width) for width in best]


def _divided(hardware: AcceleratorGroup) -> Iterator[Groups]:
    for prefill, decode in product(hardware.profiles, repeat=2):
        most = (hardware.gpus - decode) // prefill
        for prefills in range(1, most + 1, max(1, -(-most // MAX_RATIOS))):
            decodes = (hardware.gpus - prefills * prefill) // decode
            if hardware.gpus - prefills * prefill - decodes * decode < prefill:  # None to spare.
                yield (
                    WorkerGroup(hardware, Role.PREFILL, prefill, prefills),
                    WorkerGroup(hardware, Role.DECODE, decode, decodes),
                )


def _splits(
    inventory: Sequence[AcceleratorGroup], estimator: Estimator, widths: int
) -> Iterator[Groups]:
    """Rates add up, so the best division gives every kind but one a single role."""
    undivided = [
        [(group,) for role in Role for group in _all_in(hardware, role, estimator, widths)]
        for hardware in inventory
    ]
    choices: list[Iterator[tuple[Groups, ...]]] = [product(*undivided)]
    for index, hardware in enumerate(inventory):
        others: list[Sequence[Groups]] = [*undivided]
        others[index] = list(_divided(hardware))
        choices.append(product(*others))
    for choice in chain(*choices):
        groups = tuple(chain(*choice))
        if _can_hand_over(groups):
            yield groups


def _can_hand_over(groups: Groups) -> bool:
    sides = [group for group in groups if group.role is not Role.BOTH]
    dtypes = {group.hardware.kv_dtype for group in sides} - {None}
    return len({group.role for group in sides}) == 2 and len(dtypes) <= 1
