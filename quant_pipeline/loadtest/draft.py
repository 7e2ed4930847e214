"""Measure how often an export's MTP layer drafts the model's own choice, beside the original's."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import torch

from quant_pipeline.calibration.baselines import ORIGINAL
from quant_pipeline.checkpoint.files import read_config
from quant_pipeline.engines.engine import parse_engine
from quant_pipeline.errors import Refusal, SourceChanged
from quant_pipeline.inspector.files.all_rules import is_decodable
from quant_pipeline.inspector.stored import StoredCheckpoint
from quant_pipeline.loadtest.agreement import STANDARD_ERRORS
from quant_pipeline.loadtest.checks import KL_LIMITS
from quant_pipeline.loadtest.held_out import PLANNED, HeldOut
from quant_pipeline.loadtest.inputs import EngineTestSetup
from quant_pipeline.loadtest.stored_mtp import as_overlay, check_stored, stored_mtp
from quant_pipeline.models.mtp import find_mtp, mtp_tensors
from quant_pipeline.runtime.evaluation import measure_tokens
from quant_pipeline.runtime.layer import Batch, HiddenStates
from quant_pipeline.runtime.mtp import MtpModel
from quant_pipeline.schema import rules
from quant_pipeline.schema.facts import LoadTestFacts
from quant_pipeline.schema.findings import Finding, Outcome

SUBJECT = "the MTP layer"
# With this many tokens, a rate's standard error is under half a percentage point.
TOKENS = 16_384
# The shares of the original's rate below which the export's has collapsed, or gets a warning.
COLLAPSED, REDUCED = 0.5, 0.9
# No trained MTP layer is expected to agree with its model as rarely as this.
UNTRAINED = 0.1
# The draft inherits the error of the model's hidden states, and may amplify it.
KL_RATIO = 4.0


@dataclass(frozen=True)
class Drafts:
    tokens: int
    # How often the draft's most likely token is the model's, in the export and in the original.
    agreement: float
    original_agreement: float
    # KL(the original's draft || the export's draft), and the same for the two models.
    kl: float
    model_kl: float


def try_mtp_layers(
    setup: EngineTestSetup,
    held_out: HeldOut,
    layouts: Mapping[str, str],
    checkpoints: Mapping[str, Path],
) -> Outcome:
    """Check the MTP layers of each layout. The facts are those of the one that drafts worst."""
    model = setup.model
    if not mtp_tensors(model.inventory.unloaded, read_config(setup.source)):
        return Outcome()
    damage: list[Finding] = []
    quality: list[Finding] = []
    measured = []
    for layout, folder in checkpoints.items():
        stored = stored_mtp(model, folder)
        engines = [parse_engine(name) for name in layouts if layouts[name] == layout]
        damage += check_stored(model, setup.codes, stored, engines)
        try:
            measured.append(drafts := measure_drafts(setup, held_out, stored))
        except SourceChanged:
            raise
        except Refusal as refusal:
            message = f"Its tensors were checked, but its draft was not measured. {refusal.cause}"
            quality += [] if damage else [rules.MTP_LAYER.unchecked(SUBJECT, message)]
            continue
        bits = min((scheme.weights.element.bits for _, scheme in stored.known.values()), default=8)
        quality += [] if setup.rehearsal else check_drafts(drafts, bits)
    facts: LoadTestFacts = {}
    if worst := min(measured, key=lambda drafts: drafts.agreement, default=None):
        facts["draft_agreement"] = worst.agreement
        facts["original_draft_agreement"] = worst.original_agreement
        facts["draft_kl"] = worst.kl
    checks = {"agrees_with_reference": damage, "within_quality_limit": quality}
    return Outcome(facts, {name: rules.summarized(found) for name, found in checks.items()})


@torch.no_grad()
def measure_drafts(setup: EngineTestSetup, held_out: HeldOut, stored: StoredCheckpoint) -> Drafts:
    """Run each model's MTP layer on that model's hidden states, and the data's next tokens."""
    model, tokens = setup.model, held_out.tokens
    if not (layout := find_mtp(model.inventory)):
        raise Refusal("Only MTP layers of Qwen's, DeepSeek's and GLM's design can be run.", "")
    if not is_decodable(stored):
        raise Refusal("Its tensors can't be read.", "")
    rows = slice(math.ceil(TOKENS / tokens.shape[1]))
    head = held_out.states(PLANNED, model, setup.codes).head
    original, planned = (
        HiddenStates([Batch(tokens[rows], held_out.last[name][rows], [])], own_head)
        for name, own_head in ((ORIGINAL, None), (PLANNED, head))
    )
    mtp, columns = MtpModel(model, layout), []
    for ids, before, after, draft_before, draft_after in zip(
        tokens[rows],
        model.log_probabilities(original),
        model.log_probabilities(planned),
        mtp.draft(original),
        mtp.draft(planned, as_overlay(stored, setup.device)),
        strict=True,
    ):
        labels = model.labels(ids)[1:]
        columns.append(
            torch.stack(
                [
                    measure_tokens(after[1:], draft_after, labels)[-1],
                    measure_tokens(before[1:], draft_before, labels)[-1],
                    measure_tokens(draft_before, draft_after, labels)[0],
                    measure_tokens(before[1:], after[1:], labels)[0],
                ]
            )
        )
    measured = torch.cat(columns, 1)
    return Drafts(measured.shape[1], *measured.mean(1).tolist())


def check_drafts(drafts: Drafts, bits: int) -> list[Finding]:
    """Judge a draft. `bits` is the MTP layer's own lowest precision, and at most 8."""
    rate, original = drafts.agreement, drafts.original_agreement
    margin = STANDARD_ERRORS * math.sqrt(original * (1 - original) / drafts.tokens)
    rates = (
        f"Its draft agrees with the model on {rate:.1%} of {drafts.tokens:,} held-out tokens, and "
        f"the original's on {original:.1%}."
    )
    if not math.isfinite(drafts.kl):
        fix = "If the export's tensors are the source's, repair the source's MTP layer."
        return [rules.MTP_LAYER.error(SUBJECT, "Its draft is not finite.", fix)]
    more_bits = "Give the MTP layer, lm_head or the model a higher-precision format."
    if rate < COLLAPSED * original - margin:
        return [rules.MTP_LAYER.error(SUBJECT, rates, more_bits)]
    # This shows damage even in a draft that was rarely right to begin with.
    if drafts.kl > (limit := KL_RATIO * drafts.model_kl + KL_LIMITS[bits]):
        message = (
            f"Its draft is at KL {drafts.kl:.3g} from the original's. The limit is {limit:.3g}."
        )
        return [rules.MTP_LAYER.error(SUBJECT, message, more_bits)]
    if original < UNTRAINED:
        fix = "The source's own MTP layer may be untrained or damaged. Serve without speculation."
        return [rules.MTP_LAYER.warning(SUBJECT, rates, fix)]
    if rate < REDUCED * original - margin:
        return [rules.MTP_LAYER.warning(SUBJECT, rates, more_bits)]
    return []
