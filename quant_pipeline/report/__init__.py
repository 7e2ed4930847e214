"""What a user reads about a run: the model card, the HTML report and their plots."""

from collections.abc import Mapping
from typing import Any

VERSION = 1

# Each stage's facts, by the stage's name. A stage that wasn't reached is absent.
Facts = Mapping[str, Mapping[str, Any]]
