"""The stand-in must catch each planted mistake, and allow what CUDA does."""

import os
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F
from transformers.utils import is_torch_cuda_available

from quant_pipeline.devices.determinism import deterministic
from quant_pipeline.devices.gpus import visible_gpus
from tests import standin_gpu

MEMORY = 1 << 20


@pytest.fixture
def events():
    with standin_gpu.machine(memory=MEMORY, jitter=0.5) as events:
        yield events


def on(gpu, *shape, **options):
    return torch.ones(shape, device=f"cuda:{gpu}", **options)


def grouped(a, b, ends, dtype=torch.bfloat16, **options):
    offsets = torch.tensor(ends, dtype=torch.int32, device="cuda:0")
    return torch._grouped_mm(a.to(dtype), b.to(dtype), offsets, **options)


FAULTS = {
    "host and GPU": lambda: on(0, 2) + torch.ones(2),
    "two GPUs": lambda: on(0, 2, 2) @ on(1, 2, 2),
    "a missing GPU": lambda: on(2, 1),
    "a GPU's index into the host": lambda: torch.ones(3)[on(0, 1, dtype=torch.long)],
    "a host scalar in a stack": lambda: torch.stack([on(0), torch.ones(())]),
    "writing to a host scalar": lambda: torch.zeros(()).add_(on(0)),
    "numpy": lambda: on(0, 2)[:1].numpy(),
    "a CPU's generator": lambda: on(0, 2).bernoulli_(generator=torch.Generator()),
    "a GPU's generator": lambda: torch.rand(2, generator=torch.Generator("cuda:0")),
    "integer products": lambda: on(0, 2, 2).int() @ on(0, 2, 2).int(),
    "no CUDA kernel": lambda: torch.histogram(on(0, 2)),
    "a module left behind": lambda: torch.nn.Linear(2, 2)(on(0, 2)),
    "too much memory": lambda: torch.empty(MEMORY + 1, dtype=torch.uint8, device="cuda:0"),
    "a median with a fixed order": lambda: deterministic(torch.device("cuda"))(torch.median)(
        on(0, 2), 0
    ),
    "unaligned rows": lambda: grouped(on(0, 4, 12), on(0, 2, 12, 8), [1, 4]),
    "unaligned groups": lambda: grouped(on(0, 8, 16), on(0, 16, 8), [3, 16]),
    "falling offsets": lambda: grouped(on(0, 4, 8), on(0, 2, 8, 8), [3, 2]),
    "1024 groups": lambda: grouped(on(0, 4, 8), on(0, 1024, 8, 8), [4] * 1024),
    "wider groups": lambda: grouped(on(0, 4, 8), on(0, 1, 8, 8), [4], out_dtype=torch.float32),
}


@pytest.mark.parametrize("mistake", FAULTS)
def test_it_refuses(mistake, events):
    with pytest.raises((RuntimeError, TypeError)):
        FAULTS[mistake]()
    assert [kind for kind in events.problems if kind.startswith("fault")]


def read_a_copy(is_careful):
    copy = on(0, 2).to("cpu", non_blocking=True)[:1]
    if is_careful:
        torch.cuda.current_stream().record_event().synchronize()
    copy.sum()


def reuse_a_pinned_buffer(is_careful):
    buffer = torch.ones(2, pin_memory=True)
    buffer.to("cuda:0", non_blocking=True)
    if is_careful:
        torch.cuda.synchronize()
    buffer.zero_()


def use_another_streams_result(is_careful):
    with torch.cuda.stream(side := torch.cuda.Stream()):
        x = on(0, 2)
    x.record_stream(torch.cuda.current_stream())
    if is_careful:
        torch.cuda.current_stream().wait_stream(side)
    x.sum()


def free_another_streams_input(is_careful):
    x, side = on(0, 2), torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        x.sum()
    if is_careful:
        x.record_stream(side)


def compute_in_a_thread(is_careful):
    torch.cuda.set_device(1)
    with ThreadPoolExecutor(initializer=lambda: is_careful and torch.cuda.set_device(1)) as pool:
        assert pool.submit(lambda: on(1, 2).sum().is_cuda).result()


def add_to_rows(is_careful):
    rows = torch.tensor([0, int(is_careful)], device="cuda:0")
    on(0, 2).index_add_(0, rows, on(0, 2))


@pytest.mark.parametrize(
    "work",
    [
        read_a_copy,
        reuse_a_pinned_buffer,
        use_another_streams_result,
        free_another_streams_input,
        compute_in_a_thread,
        add_to_rows,
    ],
)
def test_it_notes_a_hazard_only_in_careless_code(work, events):
    work(is_careful=True)
    assert not events.problems
    work(is_careful=False)
    (problem,) = events.problems
    assert problem.startswith("hazard")


def test_attentions_gradients_vary(events):
    x = torch.randn(1, 2, 8, 8, device="cuda:0", requires_grad=True)
    first, second = (
        torch.autograd.grad(F.scaled_dot_product_attention(x, x, x).square().sum(), x)[0]
        for _ in range(2)
    )
    assert not first.equal(second) and events.problems


def test_it_allows_what_cuda_does(events):
    torch.cuda.set_device(1)
    x = (on(1, 4) * torch.tensor(2.0))[torch.tensor([0, 1])].requires_grad_()
    (gradient,) = torch.autograd.grad(torch.nn.Linear(2, 2).to("cuda:1")(x).sum(), x)
    assert gradient.device == torch.device("cuda:1") and x.detach().cpu().numpy().sum() == 4
    half = on(1, 2, 257, dtype=torch.bfloat16)
    assert torch.mm(half, half.T, out_dtype=torch.float32)[0, 0] == 257
    assert not events.problems


def test_it_counts(events):
    x = on(0, 100)
    with standin_gpu.recording() as inner:
        assert x.sum().item() == 100
    assert (inner.launches, inner.syncs, events.launches) == (1, 1, 2)
    assert torch.cuda.memory_allocated(0) == 400
    del x
    assert torch.cuda.memory_allocated(0) == 0 and visible_gpus()[0].free_bytes < MEMORY
    torch.cuda.empty_cache()
    assert visible_gpus()[0].free_bytes == MEMORY


@pytest.mark.parametrize(
    ("capability", "dtype", "launches", "syncs"),
    [(9.0, torch.bfloat16, 2, 0), (9.0, torch.float32, 5, 1), (8.0, torch.bfloat16, 5, 1)],
)
def test_a_grouped_product_is_one_kernel_only_where_cuda_has_it(capability, dtype, launches, syncs):
    with standin_gpu.machine(capability=capability):
        x, weights = on(0, 6, 8, dtype=dtype), on(0, 5, 8, 8, dtype=dtype)
        ends = torch.tensor([0, 1, 2, 3, 5], dtype=torch.int32, device="cuda:0")
        with standin_gpu.recording() as events:
            product = torch._grouped_mm(x, weights.mT, ends)
        assert (events.launches, events.syncs) == (launches, syncs)
        assert product[:5].eq(8).all() and product[5].isnan().all()


def test_a_fork_cannot_inherit_cuda(events):
    on(0, 1)
    if not (child := os.fork()):
        try:
            on(0, 1)
        except RuntimeError:
            os._exit(7)
        os._exit(0)
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 7


def test_it_leaves_nothing_behind():
    def answers():
        return visible_gpus(), is_torch_cuda_available(), torch.Generator

    before = answers()
    with standin_gpu.machine(gpus=3):
        assert len(visible_gpus()) == 3 and is_torch_cuda_available()
        kept = on(0, 1)
    assert answers() == before
    with standin_gpu.machine() as events:
        kept.sum()
    assert not events.problems
