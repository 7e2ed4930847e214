"""Write the prompts for comparing answer lengths, and describe each answer."""

import random
from itertools import cycle, islice

from quant_pipeline.data.prompts import REQUESTS, write_prompt
from quant_pipeline.tasks.job import Answer

# This differs from the seed of `self` calibration data, so that the prompts differ too.
SEED = 1
# An answer loops if it ends with REPEATS copies of a passage that fill MIN_CHARACTERS or more.
REPEATS, MIN_CHARACTERS = 3, 60


def prompt_texts(count: int) -> list[str]:
    rng = random.Random(SEED)
    return [write_prompt(template, rng) for template in islice(cycle(REQUESTS), count)]


def describe_answer(text: str, tokens: int, cap: int) -> Answer:
    return {"tokens": tokens, "capped": tokens >= cap, "looping": tokens >= cap and loops(text)}


def loops(text: str) -> bool:
    for period in range(1, len(text) // REPEATS + 1):
        span = max(REPEATS * period, MIN_CHARACTERS)
        if span <= len(text) and text.endswith(text[-span:-period]):
            return True
    return False
