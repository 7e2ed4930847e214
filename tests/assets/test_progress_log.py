import re
from queue import Queue

from quant_pipeline.assets import progress_log
from quant_pipeline.process.progress import track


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
