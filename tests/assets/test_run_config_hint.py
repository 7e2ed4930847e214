import pytest

from quant_pipeline.assets.jobs import run_config_hint


@pytest.mark.parametrize(
    ("message", "hint"),
    [
        ("Raise --max-kl.", "In run config, --max-kl is `max_kl`."),
        (
            "Drop --max-kl, or --bits=5 (--max-kl is exact).",
            "In run config, --max-kl is `max_kl` and --bits is `bits`.",
        ),
        ("Use --no-fold.", "In run config, --no-fold is `fold: false`."),
        ("Give --task-path.", "In run config, --task-path is `task_path`."),
        ("/models/org--bits takes --enforce-eager and --no-bits.", ""),
        ("The hub is down.", ""),
    ],
)
def test_the_hint_covers_just_the_options_that_a_message_names(message, hint):
    assert run_config_hint(message) == hint
