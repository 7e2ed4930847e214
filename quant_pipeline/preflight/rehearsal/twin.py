"""Build a twin: a small random model of the source's class, with the quirks of trained weights.

Freshly initialized weights hide bugs. Norm gains of one survive a wrong fold, zero biases survive
being dropped, and flat logits look the same whatever the layers compute.
"""

import math
import shutil
import string
from pathlib import Path

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedConfig, PreTrainedModel, PreTrainedTokenizerFast

from quant_pipeline.checkpoint.names import experts_name
from quant_pipeline.models.inventory import Inventory
from quant_pipeline.models.parameter_views import saved_names
from quant_pipeline.models.shrink import shrink_config
from quant_pipeline.models.skeleton import (
    load_config,
    model_class,
    output_head,
    remote_code_is_trusted,
)
from quant_pipeline.models.twin_sizes import VOCABULARY, WIDTH
from quant_pipeline.preflight.rehearsal.names import name_as_in
from quant_pipeline.preflight.rehearsal.unloaded import add_unloaded_tensors

LOGIT_SPREAD = 1.8
LINEAR_GAIN = 0.6
OUTLIER_CHANNELS = 2
OUTLIER_GAIN = 6.0

CHAT_TEMPLATE = (
    "{{ bos_token }}{% for message in messages %}"
    "{{ message['role'] }}: {{ message['content'] }}{{ eos_token }}{% endfor %}"
    "{% if add_generation_prompt %}assistant: {% endif %}"
)


def build_twin(
    config_folder: Path, out: Path, model: Inventory | None = None, width: int = WIDTH
) -> Path:
    """Write a twin of the model that `config_folder` describes, without reading its weights.

    If `model` gives the source's inventory, the twin's files hold the same kinds of tensor.
    """
    stacked = model and any(linear.source != linear.weight for linear in model.linears.values())
    config = load_config(config_folder)
    twin = random_model(shrink_config(config, width))
    would_split = any(map(experts_name, saved_names(twin, twin.state_dict())))
    twin.save_pretrained(out, save_original_format=not (stacked and would_split))
    # Saving records transformers' class name, but a server needs the source's, which may differ.
    twin.config.architectures = config.architectures or twin.config.architectures
    twin.config.save_pretrained(out)
    byte_tokenizer().save_pretrained(out)
    # Some of vLLM's classes open the processor even if they are to serve only text.
    for pattern in ("preprocessor_config.json", *["*.py"] * remote_code_is_trusted()):
        for file in config_folder.glob(pattern):
            shutil.copyfile(file, out / file.name)
    if model:
        name_as_in(model, out)
    if model and model.unloaded:
        add_unloaded_tensors(model, out)
    return out


@torch.no_grad()
def random_model(config: PreTrainedConfig, seed: int = 0) -> PreTrainedModel:
    dtype = config.dtype or config.get_text_config().dtype or torch.float32
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(seed)
        model = model_class(config)._from_config(config, dtype=torch.float32)
        ends = (model.get_input_embeddings().weight, output_head(model).weight)
        width = ends[0].shape[1]
        for name, weight in model.named_parameters():
            if any(weight is end for end in ends):
                weight.normal_(std=LOGIT_SPREAD / math.sqrt(width))
            elif name.endswith("bias"):
                weight.add_(0.1 * torch.randn_like(weight))
            elif weight.ndim > 1:
                weight.normal_(std=LINEAR_GAIN / math.sqrt(weight.shape[-1]))
            elif name.endswith("weight"):
                in_a_layer = any(part.isdigit() for part in name.split("."))
                # Adding works for both norm conventions, where the gain is `weight` or `1 +
                # weight`.
                weight.add_(_norm_gain(len(weight), width, in_a_layer) - 1)
        for module in model.modules():
            # Gemma 4 scales its attention scores through this gain. Without it, attention is
            # chaotic.
            gain = getattr(getattr(module, "q_norm", None), "weight", None)
            if getattr(module, "scaling", None) == 1 and gain is not None:
                gain.div_(math.sqrt(len(gain)))
    for part in (model.config, *vars(model.config).values()):
        if isinstance(part, PreTrainedConfig):
            part.dtype = dtype
    return model.to(dtype).eval()


def _norm_gain(size: int, width: int, in_a_layer: bool) -> torch.Tensor:
    gain = (0.2 * torch.randn(size)).exp()
    if not in_a_layer:
        # Without mixed signs, a model with tied embeddings only ever repeats its input.
        gain[torch.randperm(size)[: size // 2]] *= -1
    elif size == width:
        gain[torch.randperm(size)[:OUTLIER_CHANNELS]] *= OUTLIER_GAIN
    return gain


def byte_tokenizer() -> PreTrainedTokenizerFast:
    """Build a byte-level tokenizer that encodes any text and decodes every id of the twin."""
    specials = ["<pad>", "<s>", "</s>"]
    tokens = specials + sorted(pre_tokenizers.ByteLevel.alphabet())
    word_starts = (string.ascii_letters + string.digits)[: VOCABULARY - len(tokens)]
    merges = [("Ġ", letter) for letter in word_starts]
    tokens += ["".join(pair) for pair in merges]
    tokenizer = Tokenizer(models.BPE({token: i for i, token in enumerate(tokens)}, merges))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    return PreTrainedTokenizerFast(
        tokenizer_object=tokenizer,
        pad_token=specials[0],
        bos_token=specials[1],
        eos_token=specials[2],
        unk_token=specials[0],
        chat_template=CHAT_TEMPLATE,
    )
