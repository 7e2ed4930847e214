"""Speculative decoding with an MTP layer, which vLLM's Triton-free CPU runner lacks.

vLLM's own code loads the draft model, runs it, and schedules and counts its drafts. A GPU verifies
a whole draft in one pass and then rolls back. This runner verifies one token at a time and stops at
the first that it rejects, which gives the same tokens and leaves no state to roll back.
"""

from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor
from vllm.config import VllmConfig
from vllm.forward_context import set_forward_context
from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.outputs import DraftTokenIds
from vllm.v1.worker.cpu.attn_utils import build_slot_mappings_by_layer
from vllm.v1.worker.cpu.standalone_model_runner import StandaloneCPUModelRunner
from vllm.v1.worker.gpu.spec_decode.eagle.utils import load_eagle_model

from quant_pipeline.serving.torch_kernels import NotEmulatedError, spans


def _unsupported(
    config: Any, listed: Any = VllmConfig._get_standalone_cpu_model_runner_unsupported_features
) -> list[str]:
    return [feature for feature in listed(config) if feature != "speculative decoding"]


VllmConfig._get_standalone_cpu_model_runner_unsupported_features = _unsupported


class SpeculatingRunner(StandaloneCPUModelRunner):
    def __init__(self, config: Any, device: torch.device) -> None:
        speculation = config.speculative_config
        if speculation.method != "mtp" or speculation.use_multi_module_mtp():
            raise NotEmulatedError("speculative decoding other than with a single MTP layer")
        super().__init__(config, device)
        self.draft_length: int = speculation.num_speculative_tokens
        # By request: the drafts that this step verifies, and those that it proposes for the next.
        self.scheduled: dict[str, list[int]] = {}
        self.proposed: dict[str, list[int]] = {}
        # For each prompt that was scored: the draft's log probability of each token from the third.
        self.draft_scores: dict[str, list[float]] = {}

    def load_model(self, *args: Any, **kwargs: Any) -> None:
        super().load_model(*args, **kwargs)
        layers = self.compilation_config.static_forward_context
        before = set(layers)
        self.drafter = load_eagle_model(self.model, self.vllm_config)
        self.draft_layers = layers.keys() - before

    def execute_model(self, step: Any, *args: Any, **kwargs: Any) -> Any:
        """Run the scheduled tokens that come before any draft."""
        self.scheduled, self.proposed = step.scheduled_spec_decode_tokens, {}
        counts = {
            request: count - len(self.scheduled.get(request, ()))
            for request, count in step.num_scheduled_tokens.items()
        }
        return super().execute_model(_with_counts(step, counts), *args, **kwargs)

    def sample_tokens(self, grammar: Any) -> Any:
        if grammar is not None:
            raise NotEmulatedError("structured output with speculative decoding")
        output = super().sample_tokens(None)
        # Log probabilities have one row for each request, so a step that has any accepts no draft.
        if output is None or output.logprobs is not None:
            return output
        sampled = dict(zip(output.req_ids, output.sampled_token_ids, strict=True))
        while accepted := [
            request
            for request, draft in self.scheduled.items()
            if sampled[request] == draft[: len(sampled[request])]
        ]:
            super().execute_model(
                _with_counts(SchedulerOutput.make_empty(), dict.fromkeys(accepted, 1))
            )
            more = super().sample_tokens(None)
            for request, tokens in zip(more.req_ids, more.sampled_token_ids, strict=True):
                sampled[request] += tokens
        return output

    def sample(self, hidden: Tensor, batch: Any, grammar: Any) -> Any:
        sampled = super().sample(hidden, batch, grammar)
        self._propose(batch, hidden, sampled[0].sampled_token_ids[:, 0])
        return sampled

    def take_draft_token_ids(self) -> DraftTokenIds:
        return DraftTokenIds([*self.proposed], [*self.proposed.values()])

    def _propose(self, batch: Any, hidden: Tensor, sampled: Tensor) -> None:
        """Draft greedily, as `TargetDependentARSpeculator.propose` does."""
        states, last = self.req_states, batch.logits_indices
        following = batch.input_ids.roll(-1)
        for row, (request, length) in enumerate(
            zip(batch.idx_mapping, batch.seq_lens, strict=True)
        ):
            is_chunk = length < states.prefill_len[request]
            following[last[row]] = (
                states.all_token_ids[request, length] if is_chunk else sampled[row]
            )
        for_logits, hidden = self._run_drafter(replace(batch, input_ids=following), hidden)
        self._score_prompts(batch, for_logits)
        drafts = [self.drafter.compute_logits(for_logits[last]).argmax(-1)]
        hidden, count = hidden[last], batch.num_reqs
        while len(drafts) < self.draft_length and batch.seq_lens.max() < self.max_model_len:
            batch = replace(
                batch,
                input_ids=drafts[-1].int(),
                positions=batch.seq_lens.long(),
                seq_lens=batch.seq_lens + 1,
                seq_lens_cpu_upper_bound=batch.seq_lens + 1,
                query_start_loc=torch.arange(count + 1, dtype=torch.int32),
                num_scheduled_tokens=np.ones(count, np.int32),
                num_tokens=count,
                num_tokens_after_padding=count,
                is_prefilling_np=np.zeros(count, bool),
            )
            for_logits, hidden = self._run_drafter(batch, hidden)
            drafts.append(self.drafter.compute_logits(for_logits).argmax(-1))
        self.proposed |= zip(batch.req_ids, torch.stack(drafts, 1).tolist(), strict=True)

    def _run_drafter(self, batch: Any, hidden: Tensor) -> tuple[Tensor, Tensor]:
        """Return the drafter's hidden states for its logits, and those for its next step."""
        tables, slots = self.prepare_attn(batch)
        groups = [
            [group for group in groups if self.draft_layers & set(group.layer_names)]
            for groups in self.attn_groups
        ]
        cache = self.kv_cache_config
        with set_forward_context(
            self.model_state.prepare_attn(batch, tables, slots, groups, cache),
            self.vllm_config,
            num_tokens=batch.num_tokens,
            slot_mapping=build_slot_mappings_by_layer(slots, cache),
        ):
            output = self.drafter(
                input_ids=batch.input_ids, positions=batch.positions, hidden_states=hidden
            )
        return output if isinstance(output, tuple) else (output, output)

    def _score_prompts(self, batch: Any, hidden: Tensor) -> None:
        states = self.req_states
        for row, (request, start, end) in enumerate(
            spans(batch.idx_mapping, batch.query_start_loc)
        ):
            targets = states.all_token_ids[request, : states.prompt_len[request]]
            targets = targets[batch.positions[start] + 2 :][: end - start, None].long()
            if len(targets) and self.prompt_logprobs_worker.uses_prompt_logprobs[request]:
                logits = self.drafter.compute_logits(hidden[start : start + len(targets)])
                scores = logits.float().log_softmax(-1).gather(1, targets).flatten()
                self.draft_scores.setdefault(batch.req_ids[row], []).extend(scores.tolist())


def _with_counts(step: Any, counts: dict[str, int]) -> Any:
    return replace(
        step, num_scheduled_tokens=counts, total_num_scheduled_tokens=sum(counts.values())
    )
