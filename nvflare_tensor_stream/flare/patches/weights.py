"""Reads the weights that NVFlare's aggregator for ScatterAndGather has given to a round's results."""

from __future__ import annotations

from typing import Any

from .feature import Feature, Part

WEIGHTS = Feature("the sites' weights in the report")

_AGGREGATOR = Part("InTimeAccumulateWeightedAggregator", lambda aggregator: [aggregator])
_OF_A_DXO = Part("DXOAggregator", lambda aggregator: aggregator.dxo_aggregators.values())


@WEIGHTS.uses(_AGGREGATOR, "dxo_aggregators")
@WEIGHTS.uses(_OF_A_DXO, "aggregation_helper.history")
def accepted_by(aggregator: Any) -> dict[str, float]:
    """Returns the weight of each site whose result was accepted. The aggregator forgets them as it aggregates."""
    taken = (each for part in aggregator.dxo_aggregators.values() for each in part.aggregation_helper.history)
    return {each["contributor_name"]: float(each["weight"]) for each in taken}
