"""From a user's text, or the model's own, to the token ids that the other stages read."""

VERSION = 1

CHECKS = {
    "enough_real_tokens": "Every sequence asked for is there, and is text rather than padding.",
    "no_overlap": "No document or sequence of the held-out part is also used for fitting.",
}
