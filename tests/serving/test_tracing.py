"""The tracer of SGLang's loader probe must give what the copies that it postpones would give."""

import itertools

import pytest
import torch

from quant_pipeline.serving.sglang_cpu.probe import audit
from quant_pipeline.serving.sglang_cpu.probe.tracing import Tracer


def shard(target, a, b):
    target[:4].copy_(a.narrow(1, 2, 4))
    target[4:].copy_(b.narrow(1, 2, 4))


def fuse(target, a, b):
    target.copy_(torch.cat([a.clone(), b.clone()])[:, :4])


def transpose(target, a, b):
    target.view(2, 4, 4)[0].copy_(a[:, :4].t().contiguous())
    target.view(2, 4, 4)[1] = b[:, 2:].to(torch.bfloat16)


def compute(target, a, b):
    target.zero_()
    target[:4] = a[:, :4]
    target.mul_(2)
    target[4:].fill_(b[0, 0].item())


def reuse(target, a, b):
    buffer = a[:, :4] + 1
    target[:4] = buffer
    buffer.add_(b[:, :4])
    target[4:] = buffer


def traced(load):
    tracer, target = Tracer(), torch.empty(8, 4)
    tracer.is_loading = True
    files = {"a": torch.arange(24.0).view(4, 6), "b": torch.arange(24.0).view(4, 6) + 100}
    expected = torch.empty(8, 4)
    load(expected, *files.values())
    for name, tensor in files.items():
        tracer.read_from_file(name, tensor)
    with tracer:
        load(target, *files.values())
    return tracer, target, files, expected


@pytest.mark.parametrize("load", [shard, fuse, transpose, compute, reuse])
def test_every_element_is_as_if_the_copies_had_run(load):
    tracer, target, files, expected = traced(load)
    for index in itertools.product(range(8), range(4)):
        assert tracer.element(target, index) == expected[index]
        if load in (shard, fuse, transpose):
            name, place = tracer.origin(target, index)
            assert files[name][place] == expected[index]
    assert tracer.history(target).origins == {"a", "b"}


def test_a_parameter_that_lacks_a_shard_is_unfilled():
    tracer, target, *_ = traced(lambda target, a, b: target[:2].copy_(a[:2, :4]))
    model = torch.nn.ParameterDict({"weight": target})
    (fault,) = audit.unfilled(model, tracer, mtp=False)
    assert fault["message"] == "It left 75% of its parameter weight unfilled."
