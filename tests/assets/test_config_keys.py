import pytest

from quant_pipeline.assets.config_keys import with_config_keys


@pytest.mark.parametrize(
    "typed, shown",
    [
        ("Raise --max-kl, or give --bits 5.5.", "Raise `max_kl`, or give `bits: 5.5`."),
        ("Use --layer mlp=int4_awq; or --gpu h100.", "Use `layer: mlp=int4_awq`; or `gpu: h100`."),
        ("Add --promote to move it.", "Add `promote: true` to move it."),
        ("Use --no-fold, not --fold.", "Use `fold: false`, not `fold: true`."),
        ("--exclude has --method rtn", "`exclude` has `method: rtn`"),
        ("Run `quant-pipeline run --engine vllm`.", "Run `quant-pipeline run --engine vllm`."),
        ("/models/org--bits takes --enforce-eager", "/models/org--bits takes --enforce-eager"),
    ],
)
def test_flags_become_keys(typed, shown):
    assert with_config_keys(typed) == shown
