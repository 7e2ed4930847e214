"""Mixed precision: which groups of linear layers get the wider format."""

VERSION = 1

CHECKS = {
    "loss_is_finite": (
        "The scored model has its output head and gives a finite loss, and every score is finite "
        "(Model-Optimizer#957)."
    ),
    "budget_holds": "The plan is within --bits, scales included, or within --max-kl.",
    "fused_members_agree": "Layers that an engine fuses share one format.",
}
