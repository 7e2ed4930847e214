"""Work that most tests of whole runs would repeat without looking at it. conftest.py applies these.

Child processes, such as the UI's runs and the installed command, take none of these shortcuts.
"""

import importlib.metadata
from functools import cache

from quant_pipeline.release.report import plots
from quant_pipeline.schema.findings import Outcome

_render = plots.as_data_uri


def remember_versions(patch):
    """Every cache key asks for libraries' versions, and each answer parses a package's metadata."""
    patch.setattr(importlib.metadata, "version", cache(importlib.metadata.version))


def reuse_pictures(patch):
    """Plot every run's figures, but render only the first picture of each set of series."""
    pictures = {}

    def render_once(figure, kind):
        series = (axes.get_legend_handles_labels()[1] for axes in figure.axes)
        if (key := (kind, *map(tuple, series))) not in pictures:
            pictures[key] = _render(figure, kind)
        return pictures[key]

    patch.setattr(plots, "as_data_uri", render_once)


def render_every_picture(patch):
    patch.setattr(plots, "as_data_uri", _render)


def lighten_runs(patch):
    from quant_pipeline.loadtest.on_transformers import ANSWER_TOKENS, REHEARSAL_ANSWER_TOKENS
    from quant_pipeline.preflight.rehearsal import rehearse

    passed = Outcome({"engines": {}}, {rehearse.LAYER_INPUTS: [], "rehearsal_passes": []})
    patch.setattr(rehearse, "rehearse", lambda *_: passed)
    # This changes the cache key, so that no other module takes the stand-in for a real rehearsal.
    patch.setattr("quant_pipeline.stages.rehearsal.TWIN_FILES", ())
    patch.setitem(ANSWER_TOKENS, "cpu", REHEARSAL_ANSWER_TOKENS)
