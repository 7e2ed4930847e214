"""The tolerances beyond which a checkpoint counts as wrong.

Limits on outputs are multiples of the RTN (round-to-nearest) error in the same model, so they mean
the same at any model size and in any format. docs/checks.md says how much damage they catch.
"""

# An output's error may be this many times RTN's. Correct checkpoints of a trained model have
# reached 2.2 times in single layers.
OUTPUT_FACTOR = 3.0
# The error due to scales may not exceed RTN's, if it makes up this fraction of the squared error.
# Rounding the few outlier weights of a trained model acts like a scale, and has made up 0.47.
SCALING_SHARE = 2 / 3
# A layer's RTN error counts as at least this fraction of the largest RTN error so far.
INHERITED = 0.7
# A cast to another 16-bit type changes a tensor by less than this relative distance.
CAST = 0.01
# No format changes a matrix by this relative distance, even with error compensation.
FAR = 0.6
# Thresholds on sign agreement, which is near 1 after quantization and 0 for unrelated values.
SIGNS_KEPT, SIGNS_LOST = 0.6, 0.2
# Each expert is given at least this many probe tokens. With fewer, its error would be too noisy.
ENOUGH_TOKENS = 16

# The largest relative error allowed in quantized activations. Quantizing to 4 bits gives up to
# 0.25, whereas a wrong scale clips them or rounds them to zero.
INPUT_TOLERANCE = 0.5
# The error from clipping activations may be this many times that from rounding them.
CLIPPING_FACTOR = 1.5
# The KL divergence from the source may be this many times RTN's.
KL_FACTOR = 3.0
# A weight is reported if it is this many times larger or smaller than in other decoder layers.
ODD_SIZE = 8.0
# On the probe text, even a small trained model stays far below this.
WRECKED_PERPLEXITY = 300.0
