"""A model's sizes, which planning measures and the estimates of memory and disk read."""

from dataclasses import dataclass, fields

from quant_pipeline.schema.facts import RecipeFacts


@dataclass(frozen=True)
class Dimensions:
    layers: int
    hidden: int
    vocabulary: int
    # Bytes of one weight in the source.
    weight_bytes: int
    # Counts of weights: all, the decoder's layers, its largest layer, the linears that count
    # towards `bits`, and those to be quantized.
    weights: int
    decoder_weights: int
    largest_layer: int
    counted: int
    quantized: int
    # Entries of the largest layer's Hessians.
    largest_hessians: int
    # Entries of the largest matrix and its Hessian.
    largest_solve: int
    # What those to be quantized take before any search, and what quantizing the head adds.
    quantized_bits: int = 0
    head_bytes: int = 0

    @classmethod
    def of(cls, facts: RecipeFacts) -> "Dimensions":
        """Older stores hold more."""
        known = {one.name for one in fields(cls)}
        return cls(**{name: value for name, value in facts["dimensions"].items() if name in known})
