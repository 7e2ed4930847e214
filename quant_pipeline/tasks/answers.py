"""The prompts whose answers are compared in length, and what is noted of each answer."""

import random
from itertools import cycle, islice

from quant_pipeline.data.prompts import REQUESTS, write_prompt
from quant_pipeline.tasks.job import Answer

# Not the seed of the model's own calibration text.
SEED = 1
# An answer loops if it ends in so many repeats of one passage, and they fill so many characters.
REPEATS, LEAST_CHARACTERS = 3, 60


def prompt_texts(count: int) -> list[str]:
    chance = random.Random(SEED)
    return [write_prompt(template, chance) for template in islice(cycle(REQUESTS), count)]


def describe_answer(text: str, tokens: int, cap: int) -> Answer:
    return {"tokens": tokens, "capped": tokens >= cap, "looping": tokens >= cap and loops(text)}


def loops(text: str) -> bool:
    for period in range(1, len(text) // REPEATS + 1):
        span = max(REPEATS * period, LEAST_CHARACTERS)
        if span <= len(text) and text.endswith(text[-span:-period]):
            return True
    return False
