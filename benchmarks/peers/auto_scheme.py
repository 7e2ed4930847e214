"""Run AutoRound's AutoScheme, which picks a mix of formats and then tunes the rounding."""

import json
from pathlib import Path
from typing import Any

from auto_round import AutoRound, AutoScheme
from transformers import AutoTokenizer

from benchmarks.peers.job import Job, serve

OPTIONS = {"mxfp4": ("MXFP4", "MXFP8"), "nvfp4": ("NVFP4", "FP8_STATIC")}
FUSED = [["q_proj", "k_proj", "v_proj"], ["gate_proj", "up_proj"]]


def quantize(job: Job) -> dict[str, Any]:
    # AutoScheme takes its calibration data only as text, from a file.
    texts = Path(job.folder) / "calibration.json"
    texts.write_text(json.dumps(AutoTokenizer.from_pretrained(job.model).batch_decode(job.tokens)))
    data = {"dataset": str(texts), "nsamples": len(job.tokens), "seqlen": len(job.tokens[0])}
    scheme = AutoScheme(job.bits, OPTIONS[job.format], shared_layers=FUSED, batch_size=1, **data)
    tuner = AutoRound(
        job.model, scheme=scheme, iters=50, batch_size=1, device_map=job.device, **data
    )
    tuner.quantize_and_save(str(job.checkpoint), format="llm_compressor")
    return {"checkpoint": str(next(job.checkpoint.rglob("config.json")).parent)}


if __name__ == "__main__":
    serve(quantize)
