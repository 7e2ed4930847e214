"""What the tests have ranks do. Their processes must be able to import it."""

import os
import signal

import torch

from quant_pipeline.calibration import calibrate as driver
from quant_pipeline.devices.attempts import batch_size
from quant_pipeline.errors import Refusal
from quant_pipeline.runtime.gradients import earlier_gradients
from quant_pipeline.runtime.layer import LayerHook
from quant_pipeline.runtime.ranks import ranks
from quant_pipeline.runtime.streaming import StreamedModel


def exchange(device):
    index = ranks().index
    own = {"codes": torch.full((index, 3), index).bfloat16(), "one": torch.tensor(1.5)}
    return ranks().gather(own), ranks().sum_(torch.tensor([index + 1.0]))


def through_a_layer(folder, tokens, device):
    """Return a layer's outputs and gradients, and the experts that each rank read."""
    model, read = StreamedModel(folder, device), set()
    locate = model._locate

    def noting(linear):
        read.add(linear.expert)
        return locate(linear)

    model._locate = noting
    layer, states = model.layer(0), model.embed(tokens[ranks().share(len(tokens))])
    outputs = [batch.hidden for batch in layer.run(states)]
    gradients = earlier_gradients(layer, states, outputs, LayerHook())
    joined = [ranks().join(found, 0, len(tokens)) for found in (outputs, gradients)]
    return joined, ranks().gather(read)


def refuse_on_the_last(device):
    if ranks().index == ranks().count - 1:
        raise Refusal("It can't.", "Don't.")
    ranks().wait()


def run_out_of_memory(device):
    if (size := batch_size(8)) > 2 and ranks().index:
        raise torch.OutOfMemoryError("CUDA out of memory.")
    return ranks().gather(size)


def die_in_the_second_layer(*arguments):
    calibrate_layer = driver.calibrate_layer

    def fatally(job, layer, *rest):
        if layer.index == 1 and ranks().index == 1:
            ranks().wait()  # For the first layer's file.
            os.kill(os.getpid(), signal.SIGKILL)
        elif layer.index == 1:
            ranks().wait()
        return calibrate_layer(job, layer, *rest)

    driver.calibrate_layer = fatally
    return driver.calibrate(*arguments)
