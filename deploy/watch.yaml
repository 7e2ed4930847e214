# An example. Copy it to QUANT_PIPELINE_HOME/watch.yaml, or name it in QUANT_PIPELINE_WATCHLIST.

defaults:
  formats: [fp8, nvfp4]
  # Each worker needs QUANT_PIPELINE_ENGINE_VLLM.
  engines: [vllm]
  evaluation: s3://my-bucket/text/evaluation.jsonl
  max_kl_increase: 10%

models:
  - HuggingFaceTB/SmolLM2-135M-Instruct

  - model: Qwen/Qwen3*
    max_parameters: 15B
    engines: [vllm, trtllm]
    accept_contract: true
    output: hf://my-org/{model}-{format}

  - model: s3://my-bucket/models/support-assistant
    formats: [nvfp4]
    bits: 5.5
    calibration: s3://my-bucket/text/support-chats.jsonl
    tasks: [gsm8k]
    min_recovery: 95%
    command: python /opt/evaluate.py {checkpoint} --device {device}
