"""Run ModelOpt's `auto_quantize` with its own calibration, in the project's environment.

transformers can't load ModelOpt's layout, so the simulated quantized model is scored in memory.
"""

from typing import Any

import torch

from benchmarks.peers.job import Job, cpu_seconds, serve
from benchmarks.score import EXPECTED, score_model
from quant_pipeline.formats import FORMATS
from quant_pipeline.hub.fetch import fetch_model, resolve_model
from quant_pipeline.planning.bits import counted_linears, counted_weights, plan_bits
from quant_pipeline.runtime.streaming import StreamedModel
from quant_pipeline.schema.spec import QuantSpec
from quant_pipeline.search import auto_quantize as modelopt


def quantize(job: Job) -> dict[str, Any]:
    start = cpu_seconds()
    streamed = StreamedModel(fetch_model(resolve_model(job.model)), job.device)
    inventory, model = streamed.inventory, modelopt.load_whole_model(streamed)
    linears = tuple(linear.name for linear in counted_linears(inventory))
    spec = QuantSpec(job.format, "rtn", linears, FORMATS[job.format].wider, job.int4_group)

    # ModelOpt's mean bits include the output head at 16 bits, and ours exclude it.
    weights, head = counted_weights(inventory), model.get_output_embeddings().weight.numel()
    effective_bits = (job.bits * weights + 16 * head) / (weights + head)
    tokens = torch.tensor(job.tokens)
    state = modelopt.run_auto_quantize(model, inventory, spec, tokens, effective_bits)
    seconds = cpu_seconds() - start

    members = modelopt.linears_by_module(inventory, spec)
    plan = {
        linear.name: modelopt.format_of(choice)
        for group, choice in state["best"]["recipe"].items()
        for module in state["candidate_stats"][group]["module_names"]
        for linear in members.get(module, [])
    }
    return {
        "quantize_cpu_seconds": seconds,
        "plan": plan,
        "bits": plan_bits(inventory, spec, plan),
        "score": score_model(model.eval(), job.work / EXPECTED, job.device),
    }


if __name__ == "__main__":
    serve(quantize)
