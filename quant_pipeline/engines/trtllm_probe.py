"""Print the log probability of each prompt token. Runs in TensorRT-LLM's own environment.

It reads the context logits, because `prompt_logprobs` omits the prompt's own token in some
versions and reports the one before it in others (TensorRT-LLM#11235, #12447).
"""

import json
import sys


def main() -> None:
    import torch
    from tensorrt_llm import LLM, SamplingParams
    from tensorrt_llm.llmapi import KvCacheConfig

    job = json.loads(sys.argv[1])
    # With KV cache block reuse, a cached prefix would come back without its logits.
    cache = KvCacheConfig(free_gpu_memory_fraction=job["cache_share"], enable_block_reuse=False)
    sampling = SamplingParams(max_tokens=1, return_context_logits=True)
    scores = []
    with LLM(**job["settings"], max_batch_size=1, kv_cache_config=cache) as llm:
        for prompt in job["prompts"]:
            logits = llm.generate([prompt], sampling, use_tqdm=False)[0].context_logits
            rows = logits.reshape(len(prompt), -1)[:-1].float().cpu().log_softmax(-1)
            scores.append(rows.gather(1, torch.tensor(prompt[1:])[:, None]).flatten().tolist())
    print("\nprobe result:", json.dumps(scores), flush=True)


if __name__ == "__main__":
    main()
