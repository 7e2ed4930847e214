"""Options are named by the flags that a user would type."""

import pytest

from quant_pipeline.errors import Refusal
from quant_pipeline.hub.fetch import ModelRef
from quant_pipeline.release.recipe_text import recipe_flags
from quant_pipeline.watch.recipes import freeze_request


def request(**options):
    return freeze_request(ModelRef("org/model", "0" * 40), "int4_awq", options, None)


def test_an_option_that_is_turned_off_is_named_by_its_negative_flag():
    flags = recipe_flags(request(task=["gsm8k"], task_chat=False, fold=False, ep=False)).split()
    assert {"--no-task-chat", "--no-fold"} <= {*flags} and "--no-ep" not in flags
    with pytest.raises(Refusal, match="--no-task-chat is set"):
        request(task_chat=False)
