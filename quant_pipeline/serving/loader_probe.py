"""Run an engine's loader probe: a program in its environment that loads a checkpoint on the CPU.

The probe prints `probe result:` and then a `LoaderReport` as JSON. A probe that prints no such line
did not start, which says nothing about the checkpoint.
"""

from pathlib import Path
from typing import Literal

from pydantic import BaseModel, ValidationError

from quant_pipeline.checkpoint.files import read_config
from quant_pipeline.engines.engine import SERVERS
from quant_pipeline.engines.server import Launch
from quant_pipeline.schema.request import Options
from quant_pipeline.serving.launcher import Installation
from quant_pipeline.serving.logs import EngineFailure, logged_errors
from quant_pipeline.serving.runner import run_probe
from quant_pipeline.serving.server import QUIET


class Fault(BaseModel, frozen=True):
    # The loader raised an exception, left a parameter unfilled, left a tensor of the files unused,
    # or changed a tensor's meaning, as by casting codes to floats.
    kind: Literal["raised", "unfilled", "unused", "misread"]
    # The parameter or tensor. For an exception, the part of the model that was being loaded.
    subject: str
    # A whole sentence.
    message: str


class Sample(BaseModel):
    """One weight of a quantized linear layer, dequantized from the engine's own parameters."""

    # The name of the tensor that holds the weight's code in the files, and the index of that
    # element. If the element packs several codes, this is the one in its lowest bits.
    tensor: str
    index: tuple[int, int]
    weight: float
    input_scale: float | None = None


class LoaderReport(BaseModel):
    # Why the probe could not judge the checkpoint, as a whole sentence.
    skipped: str = ""
    faults: list[Fault] = []
    samples: list[Sample] = []
    # What the probe left out, in whole sentences. They are shown beside the verdict.
    doubts: list[str] = []


def ask_loader(installed: Installation, options: Options, folder: Path, log: Path) -> LoaderReport:
    server = SERVERS[installed.engine]
    assert server.loader
    launch = Launch(str(folder.absolute()), options, read_config(folder))
    variables = QUIET | server.variables | {"CUDA_VISIBLE_DEVICES": ""}
    command = installed.launcher.command(server.loader(launch), variables)
    try:
        return LoaderReport.model_validate(run_probe(command, log))
    except EngineFailure as failure:
        cause = "".join(f' Its log says: "{error}"' for error in logged_errors(failure.log)[-1:])
        return LoaderReport(skipped=f"{failure.what.capitalize()}.{cause}")
    except ValidationError:
        return LoaderReport(skipped="Its probe's result was not in the expected form.")
