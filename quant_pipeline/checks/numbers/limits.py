"""How far another tool's checkpoint may stray before it counts as wrong."""

# An output may be this many times as far from the source's as nearest rounding's, plus the margin.
# Sound checkpoints of a trained model have reached 2.2 times, in single layers.
OUTPUT_FACTOR, OUTPUT_MARGIN = 3.0, 0.05
# Nearest rounding's error counts as at least this share of the coarsest layer's so far.
INHERITED = 0.7
# A cast to another 16-bit type moves a tensor by less than this.
CAST = 0.01
# No format's rounding, however compensated, moves a matrix this far.
FAR = 0.6
# Rounding and rescaling keep nearly every sign. Unrelated values agree by chance alone, at 0.
SIGNS_KEPT, SIGNS_LOST = 0.6, 0.2

# Rounding to 4 bits moves an input by up to a quarter. A wrong scale clips or zeroes it.
INPUT_TOLERANCE = 0.5
# KL from the source may be this many times nearest rounding's, plus the margin.
KL_FACTOR, KL_MARGIN = 3.0, 0.05
# A weight this many times larger or smaller than its peers in other layers stands out.
ODD_SIZE = 8.0
# On the probe text, even a small trained model stays far below this.
WRECKED_PERPLEXITY = 300.0
