import threading
import time

from quant_pipeline.watch.deadlines import within


def test_a_call_that_hangs_does_not_hold_up_the_tick():
    release = threading.Event()
    try:
        assert within(time.monotonic(), lambda item: release.wait(), ["stuck"]) == []
    finally:
        release.set()


def test_finished_calls_come_back_in_order():
    assert within(time.monotonic() + 600, str.upper, "ab") == [("a", "A"), ("b", "B")]
