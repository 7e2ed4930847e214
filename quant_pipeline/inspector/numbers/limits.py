"""How far another tool's checkpoint may stray before it counts as wrong.

Limits on outputs are multiples of nearest rounding's error in the same model, so they mean the
same at any size and in any format. docs/checks.md has the share of damage that they catch.
"""

# An output may be this many times as far from the source's as nearest rounding's.
# Sound checkpoints of a trained model have reached 2.2 times, in single layers.
OUTPUT_FACTOR = 3.0
# Scales alone may move it no further than nearest rounding does, if they make this share of its
# squared error. Rounding a trained model's few huge weights acts as a scale, and has made 0.47.
SCALING_SHARE = 2 / 3
# Nearest rounding's error counts as at least this share of the coarsest layer's so far.
INHERITED = 0.7
# A cast to another 16-bit type moves a tensor by less than this.
CAST = 0.01
# No format's rounding, however compensated, moves a matrix this far.
FAR = 0.6
# Rounding and rescaling keep nearly every sign. Unrelated values agree by chance alone, at 0.
SIGNS_KEPT, SIGNS_LOST = 0.6, 0.2
# Each expert is given at least this many of the probe's tokens. Fewer would leave it to chance.
ENOUGH_TOKENS = 16

# Rounding to 4 bits moves an input by up to a quarter. A wrong scale clips or zeroes it.
INPUT_TOLERANCE = 0.5
# Clipping may move inputs this many times as far as rounding alone does.
CLIPPING_FACTOR = 1.5
# KL from the source may be this many times nearest rounding's.
KL_FACTOR = 3.0
# A weight this many times larger or smaller than its peers in other layers stands out.
ODD_SIZE = 8.0
# On the probe text, even a small trained model stays far below this.
WRECKED_PERPLEXITY = 300.0
