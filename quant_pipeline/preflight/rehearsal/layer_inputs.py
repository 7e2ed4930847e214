"""Check that running a model one layer at a time is the same as running it whole.

Every stage relies on that. It breaks when a layer is given another layer's mask or positions,
or when layers share state that the model passes between them.
"""

from pathlib import Path

import torch
from torch import Tensor

from quant_pipeline.runtime.arithmetic import NativeArithmetic
from quant_pipeline.runtime.driver import run_model
from quant_pipeline.runtime.evaluation import compare
from quant_pipeline.runtime.streaming import StreamedModel
from quant_pipeline.schema import rules
from quant_pipeline.schema.findings import Outcome

# Both runs use the same kernels, so healthy twins score 0. A wrong mask scores above 0.01.
MAX_KL = 1e-3


@torch.no_grad()
def check_layer_inputs(twin: Path, tokens: Tensor, device: str) -> Outcome:
    streamed = StreamedModel(twin, device)
    whole = type(streamed.skeleton).from_pretrained(twin, experts_implementation="eager")
    with NativeArithmetic():
        logits = whole.to(device)(input_ids=tokens.to(device), use_cache=False).logits
    streamed_log_probs = streamed.log_probabilities(run_model(streamed, tokens))
    kl = compare(logits.float().log_softmax(-1), streamed_log_probs, tokens).kl
    mismatch = rules.CALIBRATION_PATH.error(
        type(whole).__name__,
        f"Run one at a time, its layers compute something else than the whole model (KL {kl:.3g}).",
        "Its layers depend on more than their arguments. Choose another model.",
    )
    return Outcome({"kl": kl}, {"layers_get_their_own_inputs": [] if kl <= MAX_KL else [mismatch]})
