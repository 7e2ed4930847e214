"""Leases are tested against a stand-in for NVIDIA's driver, with real locks and processes."""

import multiprocessing
import tempfile
import time
from types import SimpleNamespace

import pynvml
import pytest

from quant_pipeline.devices import gpus
from quant_pipeline.devices.attempts import batch_size, retry_smaller
from quant_pipeline.devices.gpus import (
    device_kind,
    device_names,
    lease_devices,
    refuse_unusable_gpus,
    visible_gpus,
)
from quant_pipeline.devices.memory import device_memory
from quant_pipeline.errors import Refusal, Unavailable

GIB = 2**30


@pytest.fixture
def three_gpus(monkeypatch, tmp_path):
    free = [10 * GIB, 80 * GIB, 80 * GIB]
    driver = {
        "nvmlInit": lambda: None,
        "nvmlDeviceGetCount": lambda: 3,
        "nvmlDeviceGetHandleByIndex": lambda index: index,
        "nvmlDeviceGetUUID": lambda index: f"GPU-{index}abc",
        "nvmlDeviceGetName": lambda index: "NVIDIA H100",
        "nvmlDeviceGetMemoryInfo": lambda index: SimpleNamespace(total=80 * GIB, free=free[index]),
    }
    for name, function in driver.items():
        monkeypatch.setattr(pynvml, name, function)
    monkeypatch.setattr(gpus, "version", lambda package: "2.13.0")
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    monkeypatch.setenv("CUDA_DEVICE_ORDER", "PCI_BUS_ID")
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)


@pytest.mark.parametrize(
    ("visible", "expected"),
    [("2,0", "20"), ("GPU-1a", "1"), ("1,7,2", "1"), ("", ""), ("-1", "")],
)
def test_cuda_visible_devices(three_gpus, monkeypatch, visible, expected):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    assert [(gpu.device, gpu.uuid) for gpu in visible_gpus()] == [
        (f"cuda:{index}", f"GPU-{physical}abc") for index, physical in enumerate(expected)
    ]


@pytest.mark.parametrize("device", ["all", "cuda", "cuda:1", "cuda:0,cuda:1"])
def test_asking_for_gpus_never_gives_the_cpu(three_gpus, monkeypatch, device):
    assert device_kind(device) == "cuda"
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    with pytest.raises(Refusal, match="0 GPUs are visible"):
        device_kind(device)
    assert device_kind("auto") == "cpu"


def test_auto_does_not_pass_over_a_gpu_that_torch_cannot_use(three_gpus, monkeypatch):
    refuse_unusable_gpus("auto")
    monkeypatch.setattr(gpus, "version", lambda package: "2.13.0+cpu")
    with pytest.raises(Unavailable, match="built without CUDA"):
        refuse_unusable_gpus("auto")
    refuse_unusable_gpus("cpu")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    refuse_unusable_gpus("auto")


def test_auto_tells_a_broken_driver_from_none(three_gpus, monkeypatch):
    def fail():
        raise pynvml.NVMLError(status)

    monkeypatch.setattr(pynvml, "nvmlInit", fail)
    status = pynvml.NVML_ERROR_LIBRARY_NOT_FOUND
    refuse_unusable_gpus("auto")
    status = pynvml.NVML_ERROR_LIB_RM_VERSION_MISMATCH
    with pytest.raises(Unavailable, match="version mismatch"):
        refuse_unusable_gpus("auto")


def test_a_lease_takes_free_gpus_all_at_once(three_gpus):
    with lease_devices(count=2, memory=40 * GIB) as first:
        assert first == ["cuda:1", "cuda:2"]
        with pytest.raises(Unavailable), lease_devices(count=2, wait_seconds=0):
            pass
        with lease_devices(wait_seconds=0) as second, lease_devices("cpu", count=2) as cpu:
            assert (second, cpu) == (["cuda:0"], ["cpu"])


def test_named_gpus_are_leased_together_and_judged_by_their_own_memory(three_gpus):
    with lease_devices("cuda:2,cuda:0", count=2) as both:
        assert both == ["cuda:2", "cuda:0"]
        with pytest.raises(Unavailable), lease_devices("all", count=3, wait_seconds=0):
            pass
    assert device_names("all") == ["cuda:0", "cuda:1", "cuda:2"]
    free = [device_memory(one).free // GIB for one in ("cuda:0", "cuda:1", "cuda:1,cuda:2", "all")]
    assert free == [10, 80, 80, 10]


@pytest.mark.parametrize("wish", [{"count": 4}, {"memory": 99 * GIB}, {"device": "cuda:3"}])
def test_an_impossible_lease_is_refused_without_waiting(three_gpus, wish):
    with pytest.raises(Refusal) as caught, lease_devices(**wish, wait_seconds=0):
        pass
    assert not isinstance(caught.value, Unavailable)


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_killed_process_frees_its_gpus(three_gpus):
    def hold():
        with lease_devices("cuda:1"):
            holding.set()
            time.sleep(600)

    forking = multiprocessing.get_context("fork")
    holding, holder = forking.Event(), forking.Process(target=hold, daemon=True)
    holder.start()
    assert holding.wait(120)
    with pytest.raises(Unavailable), lease_devices("cuda:1", wait_seconds=0):
        pass
    holder.kill()
    holder.join()
    with lease_devices("cuda:1", wait_seconds=0) as leased:
        assert leased == ["cuda:1"]


def test_out_of_memory_halves_the_batch_until_it_fits_or_cannot():
    def work(limit):
        tried.append(batch_size(8))
        if tried[-1] > limit:
            raise RuntimeError("CUDA out of memory. Tried to allocate 2.00 GiB")
        return "done"

    tried = []
    assert (retry_smaller(lambda: work(2)), tried, batch_size(8)) == ("done", [8, 4, 2], 8)
    tried = []
    with pytest.raises(Unavailable, match="smallest batch"):
        retry_smaller(lambda: work(0))
    assert tried == [8, 4, 2, 1]
