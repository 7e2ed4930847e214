"""Find out in seconds, before any weights are fetched, whether a request can work."""

VERSION = 2

CHECKS = {
    "request_is_feasible": "The model's real dimensions suit the format, the parallel size, the "
    "rotation, the budget and every chosen engine.",
    "layers_get_their_own_inputs": "Run one at a time, the layers of a small twin of the model "
    "compute what the whole twin does: each gets its own mask and positions (FP-Quant#20).",
    "rehearsal_passes": "The twin passes through calibration, the search, the export and the "
    "embedded engine, and all of their checks.",
}
