import re
from queue import Queue

from quant_pipeline.assets import progress_log
from quant_pipeline.process.context import set_to
from quant_pipeline.process.progress import subject, track


def test_the_log_has_the_layers_done_and_the_time_left(monkeypatch):
    monkeypatch.setattr(progress_log, "POLL_SECONDS", 0.001)
    lines = Queue()
    with progress_log.logging_progress(lines.put):
        layers = track(range(8), "Calibrating", unit="layers")
        next(layers)
        assert lines.get(timeout=60) == "Calibrating: 0 of 8 layers done."
        next(layers)
        assert re.fullmatch(
            r"Calibrating: 1 of 8 layers done, about \d+ (s|min) left\.", lines.get(timeout=60)
        )
        layers.close()


def test_a_resumed_loop_counts_the_earlier_layers_and_a_twin_is_named(monkeypatch):
    monkeypatch.setattr(progress_log, "POLL_SECONDS", 0.001)
    lines = Queue()
    with progress_log.logging_progress(lines.put), set_to(subject, "the twin"):
        layers = track(range(4, 8), "Calibrating", unit="layers", earlier=4)
        next(layers)
        assert lines.get(timeout=60) == "Calibrating (the twin): 4 of 8 layers done."
        next(layers)
        assert lines.get(timeout=60).startswith("Calibrating (the twin): 5 of 8 layers done, about")
        layers.close()
