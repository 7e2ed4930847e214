"""Test a server that speculates with the MTP layer. A wrong draft changes none of its answers."""

import math
from dataclasses import asdict, dataclass
from pathlib import Path

import torch
from torch import Tensor

from quant_pipeline.engines.engine import SERVERS
from quant_pipeline.loadtest.agreement import FLOORS, STANDARD_ERRORS, Distance
from quant_pipeline.loadtest.checks import check_distance
from quant_pipeline.loadtest.draft import COLLAPSED
from quant_pipeline.loadtest.inputs import EngineTestSetup
from quant_pipeline.loadtest.stored_mtp import as_overlay, stored_mtp
from quant_pipeline.models.mtp import find_mtp
from quant_pipeline.runtime.driver import run_model
from quant_pipeline.runtime.layer import Overlays
from quant_pipeline.runtime.mtp import MtpModel
from quant_pipeline.schema import rules
from quant_pipeline.schema.facts import EngineFacts
from quant_pipeline.schema.findings import Finding, Outcome
from quant_pipeline.serving.runner import RunningServer
from quant_pipeline.serving.server import ServerUnderTest

PROMPTS, PROMPT_TOKENS = 8, 32
ANSWER_TOKENS = {"cpu": 16, "cuda": 128}


@dataclass(frozen=True)
class Speculated:
    # The drafts that the server verified, and the tokens of them that it accepted.
    drafts: int
    accepted: int
    # From an emulation, without activation quantization: the draft's log probability of each token
    # of the scored prompts, from the third.
    scores: Tensor | None


def speculate(
    server: ServerUnderTest, running: RunningServer, setup: EngineTestSetup, folder: Path
) -> Speculated | None:
    """Have the server generate greedily, or return None if it doesn't draft with the MTP layer."""
    speculation = SERVERS[server.name].speculation
    if not (speculation and server.drafts_with_mtp):
        return None
    prompts = setup.held_out[:PROMPTS, :PROMPT_TOKENS].tolist()
    length = ANSWER_TOKENS["cpu" if server.emulated else setup.device_kind]
    with running.expecting_usual_answers():
        counts = speculation.count(
            running.post, running.get, str(folder.absolute()), prompts, length
        )
        return Speculated(*counts, server.draft_scores(running))


def judge_speculation(
    engine: str,
    speculated: Speculated,
    setup: EngineTestSetup,
    checkpoint: Path,
    tokens: Tensor,
    unrounded: Overlays,
    noise: float,
) -> Outcome:
    """`noise` is the limit on the model's own distance, whose hidden states the draft inherits."""
    facts: EngineFacts = {}
    findings = check_acceptance(engine, speculated, setup.draft_agreement)
    if speculated.drafts:
        facts["accepted_per_draft"] = speculated.accepted / speculated.drafts
    if speculated.scores is not None and setup.draft_agreement is not None:
        simulated = _simulated_scores(setup, checkpoint, tokens, unrounded)
        # The median ignores the few tokens at which a last-bit difference picks another expert.
        gap = (simulated - speculated.scores[-len(simulated) :]).abs().median().item()
        distance = Distance(len(simulated), gap, max(FLOORS["log_probability"], noise))
        facts["draft_distance"] = asdict(distance)
        findings += check_distance(engine, distance, "In its MTP layer's draft")
    return Outcome(facts, {"agrees_with_reference": findings})


def check_acceptance(engine: str, speculated: Speculated, expected: float | None) -> list[Finding]:
    """Fail a server that accepts far less than `expected`, the simulated rate of a first token."""
    drafts, accepted = speculated.drafts, speculated.accepted
    if not drafts:
        message = f"{engine} reported no drafts, so their acceptance is unknown."
        return [rules.MTP_LAYER.unchecked(engine, message, "Leave the engine's statistics on.")]
    if expected is None:
        return []
    margin = STANDARD_ERRORS * math.sqrt(expected * (1 - expected) / drafts)
    if accepted / drafts >= COLLAPSED * expected - margin:
        return []
    message = (
        f"{engine} accepted {accepted} tokens from {drafts} drafts, although the MTP layer in the "
        f"files agrees with the model on {expected:.1%} of tokens."
    )
    fix = f"Serve without speculative decoding, and report how {engine} loads this MTP layer."
    return [rules.MTP_LAYER.error(engine, message, fix)]


@torch.no_grad()
def _simulated_scores(
    setup: EngineTestSetup, checkpoint: Path, tokens: Tensor, unrounded: Overlays
) -> Tensor:
    model, layout = setup.model, find_mtp(setup.model.inventory)
    assert layout
    overlay = as_overlay(stored_mtp(model, checkpoint), setup.device, rounds_inputs=False)
    drafts = MtpModel(model, layout).draft(run_model(model, tokens, unrounded), overlay)
    pairs = zip(tokens, drafts, strict=True)
    return torch.cat([rows[:-1].cpu().gather(1, ids[2:, None]) for ids, rows in pairs]).flatten()
