"""Goes through roles, ratios and widths, and keeps those whose estimates are best."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import chain, product

from pdrouter.planner.arrangement import Arrangement, WorkerGroup
from pdrouter.planner.estimate import Estimator
from pdrouter.planner.inventory import AcceleratorGroup
from pdrouter.routing.types import Mode, Role

MAX_RATIOS = 32  # Ways to divide one kind between prefill and decode.
MANY_KINDS = 3  # With more, only each kind's best width for a role is tried.
WORTH_A_TRY = 0.8  # Of the best estimate.
WORTH_RANKS = 1.05  # What expert parallelism has to gain, as ranks are never evenly loaded.

Groups = tuple[WorkerGroup, ...]


def shortlist(
    inventory: Sequence[AcceleratorGroup], estimator: Estimator, size: int, mixes: bool = True
) -> list[Arrangement]:
    """Up to `size` that serve whole and `size` that split, the best estimate first.

    With `mixes`, also one that does both, if it would beat them.
    """

    def rate(arrangement: Arrangement) -> float:
        return estimator.rate(arrangement.groups)

    def best(candidates: Iterable[Groups], mode: Mode, count: int) -> list[Arrangement]:
        """Of those that one side limits alike, only that with most to spare on its other side."""
        scored = (
            (estimator.rate(groups), sum(map(estimator.own_rate, groups)), groups)
            for groups in candidates
        )
        top: dict[float, Arrangement] = {}
        for estimate, _, groups in sorted(scored, key=lambda each: each[:2], reverse=True):
            if len(top) == count or estimate < WORTH_A_TRY * max(top, default=0.0):
                break
            each = Arrangement(groups, mode)
            if estimator.can_meet(groups) and (mode is Mode.WHOLE or each.can_hand_over):
                top.setdefault(estimate, each)
        return list(top.values())

    widths = 3 if len(inventory) <= MANY_KINDS else 1
    wholes = product(*(_all_in(hardware, Role.BOTH, estimator, widths) for hardware in inventory))
    splits: dict[bool, list[Groups]] = {False: [], True: []}  # By whether some serve whole.
    for groups in _splits(inventory, estimator, min(2, widths)):
        splits[any(group.role is Role.BOTH for group in groups)].append(groups)
    chosen = best(wholes, Mode.WHOLE, size) + best(splits[False], Mode.SPLIT, size)
    leader = max(map(rate, chosen), default=0.0)
    chosen += [each for each in best(splits[True], Mode.AUTO, int(mixes)) if rate(each) > leader]
    return sorted(chosen, key=rate, reverse=True)


def group_of(
    hardware: AcceleratorGroup, role: Role, width: int, workers: int, estimator: Estimator
) -> WorkerGroup:
    plain = WorkerGroup(hardware, role, width, workers)
    if width not in hardware.expert_profiles:
        return plain
    spread = replace(plain, spreads_experts=True)
    gains = estimator.own_rate(spread) > WORTH_RANKS * estimator.own_rate(plain)
    return spread if gains and estimator.suits(spread) else plain


def _all_in(
    hardware: AcceleratorGroup, role: Role, estimator: Estimator, widths: int
) -> list[WorkerGroup]:
    groups = (group_of(hardware, role, n, hardware.gpus // n, estimator) for n in hardware.profiles)
    ranked = sorted(groups, key=estimator.own_rate, reverse=True)
    best_suited = list(filter(estimator.suits, ranked))[:1]
    return list(dict.fromkeys(ranked[:widths] + best_suited))


def _divided(hardware: AcceleratorGroup, estimator: Estimator) -> Iterator[Groups]:
    for prefill, decode in product(hardware.profiles, repeat=2):
        most = (hardware.gpus - decode) // prefill
        for prefills in range(1, most + 1, max(1, -(-most // MAX_RATIOS))):
            decodes = (hardware.gpus - prefills * prefill) // decode
            if hardware.gpus - prefills * prefill - decodes * decode < prefill:  # None to spare.
                yield (
                    group_of(hardware, Role.PREFILL, prefill, prefills, estimator),
                    group_of(hardware, Role.DECODE, decode, decodes, estimator),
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
        others[index] = list(_divided(hardware, estimator))
        choices.append(product(*others))
    for choice in chain(*choices):
        groups = tuple(chain(*choice))
        if {Role.PREFILL, Role.DECODE} <= {group.role for group in groups}:
            yield groups
