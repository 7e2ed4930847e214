"""A model's sizes, which planning measures and the estimates of memory and disk read."""

from dataclasses import dataclass, fields

from quant_pipeline.schema.facts import RecipeFacts


@dataclass(frozen=True)
class Dimensions:
    layers: int
    hidden: int
    vocabulary: int
    # The size in bytes of one weight in the source.
    weight_bytes: int
    # Numbers of weights: in the whole model, in all decoder layers, in the largest decoder layer,
    # in the linear layers that count towards `bits`, and in those that will be quantized.
    weights: int
    decoder_weights: int
    largest_layer: int
    counted: int
    quantized: int
    # The number of entries in all of the largest decoder layer's Hessians.
    largest_hessians: int
    # The number of entries in the largest weight matrix and its Hessian.
    largest_solve: int
    # The bits of the quantized weights before any search, and the bytes a quantized head adds.
    quantized_bits: int = 0
    head_bytes: int = 0

    @classmethod
    def of(cls, facts: RecipeFacts) -> "Dimensions":
        """Read the dimensions from stored facts, ignoring the extra fields of older manifests."""
        known = {field.name for field in fields(cls)}
        return cls(**{name: value for name, value in facts["dimensions"].items() if name in known})
