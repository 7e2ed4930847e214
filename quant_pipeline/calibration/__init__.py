"""From weights and text to codes and scales."""

VERSION = 1

CHECKS = {
    "folding_kept_function": "Each layer computes what it did before scales were folded into it.",
    "scales_are_finite": "Every scale is finite and positive in the type that stores it.",
    "every_layer_covered": "Every planned layer and expert has codes, and saw calibration text.",
}
