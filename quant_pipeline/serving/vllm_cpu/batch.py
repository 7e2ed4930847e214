"""The model runner's bookkeeping and sampling, ported from the kernels in vllm/v1/worker/gpu.

`requests` gives each request's row in the runner's state, and `starts` its tokens in the batch.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from vllm import _cpu_ops

from quant_pipeline.serving.torch_kernels import spans


def replaces(function: Callable[..., Any]) -> Callable[..., Any]:
    """Install a function in vLLM's `_cpu_ops`, in place of the one with the same name."""
    getattr(_cpu_ops, function.__name__)  # Fails if vLLM has renamed it.
    setattr(_cpu_ops, function.__name__, function)
    return function


@replaces
def gather_block_table_cpu(table: Tensor, output: Tensor, requests: Tensor, *args: Any) -> None:
    counts, _ = args
    for row, request in enumerate(requests.tolist()):
        output[row, : counts[request]] = table[request, : counts[request]]


@replaces
def compute_slot_mapping_cpu(table: Tensor, slots: Tensor, *args: Any) -> None:
    requests, starts, positions, size, enabled, padding = args
    slots.fill_(padding)
    for request, start, end in spans(requests, starts) if enabled else ():
        at = positions[start:end]
        slots[start:end] = table[request, at // size].long() * size + at % size


@replaces
def prepare_prefill_inputs_cpu(ids: Tensor, *args: Any) -> None:
    _, requests, starts, tokens, prompts, num_computed = args
    for request, start, end in spans(requests, starts):
        if num_computed[request] < prompts[request]:
            ids[start:end] = tokens[request, num_computed[request] :][: end - start]


@replaces
def prepare_pos_seq_lens_cpu(requests: Tensor, starts: Tensor, *args: Tensor) -> None:
    num_computed, positions, lengths = args
    lengths.zero_()
    for row, (request, start, end) in enumerate(spans(requests, starts)):
        lengths[row] = num_computed[request] + end - start
        positions[start:end] = num_computed[request] + torch.arange(end - start)


@replaces
def prepare_mrope_positions_cpu(positions: Tensor, known: Tensor, *args: Tensor) -> None:
    (shifts, requests, starts, prompts, num_computed), axes = args, len(positions)
    for request, start, end in spans(requests, starts):
        at = num_computed[request] + torch.arange(end - start)
        if num_computed[request] < prompts[request]:
            positions[:, start:end] = known[axes * request : axes * (request + 1), at]
        else:
            positions[:, start:end] = at + shifts[request]


@replaces
def combine_sampled_and_draft_tokens_cpu(ids: Tensor, requests: Tensor, *args: Any) -> Tensor:
    """Fill in the last sampled tokens. Drafts are verified singly, so a request has one logit."""
    last, starts, lengths, prompts, *_ = args
    for row, (request, _, end) in enumerate(spans(requests, starts)):
        if lengths[row] > prompts[request]:
            ids[end - 1] = last[request].item()
    return starts[1 : len(requests) + 1].long() - 1


@replaces
def get_prompt_logprobs_token_ids_cpu(count: int, starts: Tensor, *args: Tensor) -> Tensor:
    (requests, num_computed, tokens), targets = args, torch.zeros(count, dtype=torch.int64)
    for request, start, end in spans(requests, starts):
        following = tokens[request, num_computed[request] + 1 :][: end - start]
        targets[start : start + len(following)] = following
    return targets


@replaces
def post_update_cpu(requests: Tensor, num_computed: Tensor, last: Tensor, *args: Any) -> None:
    seen, sampled, counts, rejected, starts, tokens, total = args
    for row, (request, start, end) in enumerate(spans(requests, starts)):
        for token in sampled[row, : counts[row]].tolist():
            last[request] = tokens[request, total[request]] = token
            total[request] += 1
            if seen is not None:
                seen[request, token] += 1
        num_computed[request] += end - start - rejected[row]


@replaces
def gumbel_sample_cpu(logits: Tensor, requests: Tensor, *args: Any) -> Tensor:
    temperatures, seeds, positions, divides, *_ = args
    logits = logits.to(torch.float32, copy=True)
    for row, request in enumerate(requests.tolist()):
        if temperature := temperatures[request].item():
            seed = hash((seeds[request].item(), positions[row].item()))
            noise = torch.empty_like(logits[row])
            noise.exponential_(generator=torch.Generator().manual_seed(seed))
            logits[row] = logits[row] / (temperature if divides else 1) - noise.log()
    return logits.argmax(-1)
