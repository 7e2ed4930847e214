"""Summarize a quantization spec as the mix of schemes that the engines' rules judge."""

from quant_pipeline.engines.mix import Mix, unlike_experts
from quant_pipeline.formats import FORMATS
from quant_pipeline.models.inventory import Linear
from quant_pipeline.planning.assignment import is_routed
from quant_pipeline.planning.mtp import mtp_mix
from quant_pipeline.schema.spec import QuantSpec


def mix_of(spec: QuantSpec, linears: list[Linear]) -> Mix:
    places = {linear.name: "experts" if is_routed(linear) else "dense" for linear in linears}
    plan = spec.plan()
    used = {(places[name], format) for name, format in plan.items()}
    decoder = Mix(
        {FORMATS[format] for place, format in used if place == "dense"},
        {FORMATS[format] for place, format in used if place == "experts"},
        FORMATS[spec.head] if spec.head else None,
        {places[name] for name in spec.searched},
        unlike_experts(
            {
                x.name: FORMATS[plan[x.name]] if x.name in plan else None
                for x in linears
                if not x.expert
            }
        ),
    )
    return mtp_mix(decoder, spec, linears)
