"""The search space, in which each group has either the base or the higher-precision format."""

import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass

from quant_pipeline.checkpoint.names import routed_beside
from quant_pipeline.formats import SOURCE
from quant_pipeline.models.inventory import Inventory, Linear
from quant_pipeline.planning.bits import (
    bit_range,
    counted_weights,
    layout_extras,
    multiplicity,
    plan_bits,
    stored_bits,
    total_bits,
)
from quant_pipeline.schema.spec import QuantSpec
from quant_pipeline.search.knapsack import choose, choose_within_all

# The format of each linear layer, by its name.
Plan = dict[str, str]


@dataclass(frozen=True)
class Group:
    """Linear layers that must share a format: fused projections, or all the experts of a layer."""

    name: str
    members: list[Linear]
    # The bits that promoting the group to higher precision adds to the checkpoint.
    cost: int

    @property
    def weights(self) -> int:
        return sum(linear.rows * linear.columns for linear in self.members)


class Space:
    def __init__(self, inventory: Inventory, spec: QuantSpec) -> None:
        self.inventory, self.spec = inventory, spec
        self.narrow, self.wide = spec.format, spec.wider or spec.format
        members: dict[str, list[Linear]] = {}
        for linear in map(inventory.linears.__getitem__, spec.linears):
            tied = spec.ties_experts and routed_beside(linear.name)
            members.setdefault(tied or linear.group, []).append(linear)
        groups = [
            Group(name, linears, sum(map(self._cost, linears))) for name, linears in members.items()
        ]
        # The search decides the format of `groups`, and --layer has fixed that of `pinned`.
        self.groups = [group for group in groups if group.members[0].name not in spec.pinned]
        self.pinned = [group for group in groups if group.members[0].name in spec.pinned]
        self.weights = counted_weights(inventory)
        self.uniform = self.widening(())

    def bits(self, plan: Plan, active: bool = False) -> float:
        return plan_bits(self.inventory, self.spec, plan, active)

    def charged_bits(self, plan: Plan, active: bool = False) -> float:
        """Return the bits per weight that count against a budget.

        A uniform plan counts as the minimum of the allowed range, and any other at its true size.
        """
        if plan == self.uniform:
            return bit_range(self.inventory, self.spec, active)[0]
        return self.bits(plan, active)

    def widening(self, groups: Collection[str]) -> Plan:
        widened = (group for group in self.groups if group.name in groups)
        return self.spec.plan() | {linear.name: self.wide for g in widened for linear in g.members}

    def costs(self, active: bool = False) -> list[int]:
        if not active:
            return [group.cost for group in self.groups]
        times = multiplicity(self.inventory, active)
        return [sum(times(x) * self._cost(x) for x in group.members) for group in self.groups]

    def room(self, bits: float, active: bool = False) -> int:
        """Return how many bits a budget leaves for promoting groups."""
        spent = total_bits(self.inventory, self.spec, self.uniform, active)
        spent += layout_extras(self.inventory, self.spec, active=active)
        # An engine needs at least one quantized layer in a quantized checkpoint.
        max_spend = sum(self.costs(active)) - (self.wide == SOURCE and not self.pinned)
        weights = counted_weights(self.inventory, active) if active else self.weights
        return max(0, math.floor(min(bits * weights - spent, max_spend)))

    def best_within(
        self, bits: float, gains: Mapping[str, float], active_bits: float | None = None
    ) -> Plan:
        values = [gains[group.name] for group in self.groups]
        if active_bits is None:
            taken = choose(values, self.costs(), self.room(bits))
        else:
            rooms = self.room(bits), self.room(active_bits, active=True)
            taken = choose_within_all(values, (self.costs(), self.costs(active=True)), rooms)
        return self.widening({g.name for g, take in zip(self.groups, taken, strict=True) if take})

    def _cost(self, linear: Linear) -> int:
        narrow, wide = (
            stored_bits(self.inventory, self.spec, linear, format)
            for format in (self.narrow, self.wide)
        )
        return wide - narrow
