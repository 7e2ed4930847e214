import json
import os
import runpy
import subprocess
import sys
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from safetensors.torch import load_file, save_file

from quant_pipeline.engines.engine import parse_engine
from quant_pipeline.export.checks import check_export
from quant_pipeline.inspector.checkpoint import check_checkpoint
from tests.forked import exit_code, forked

PEER_TOOLS = Path(__file__).with_name("peer_tools.py")


@dataclass
class Checkpoint:
    folder: Path
    source: Path
    request: Any = None
    codes: Any = None
    facts: Any = None

    def check(self, *engines, source=False, **options):
        original = str(self.source) if source else None
        return check_checkpoint(str(self.folder), engines, original, **options)

    def asset_checks(self):
        readers = {self.folder: list(map(parse_engine, self.request.engine))}
        return check_export(self.request, self.source, self.codes, readers, "cpu")

    @contextmanager
    def tensors(self):
        file = self.folder / "model.safetensors"
        tensors = {name: tensor.clone() for name, tensor in load_file(file).items()}
        yield tensors
        file.unlink()
        save_file(tensors, file, {"format": "pt"})

    @contextmanager
    def json(self, name="config.json"):
        content = json.loads((self.folder / name).read_text())
        yield content
        (self.folder / name).write_text(json.dumps(content))

    def exclude(self, edit):
        """Replace the exclusion list, in each config that has one."""
        with self.json() as config:
            config["quantization_config"]["ignore"] = edit(config["quantization_config"]["ignore"])
        if (self.folder / "hf_quant_config.json").exists():
            with self.json("hf_quant_config.json") as other:
                other["quantization"]["exclude_modules"] = config["quantization_config"]["ignore"]


def errors(findings):
    return [finding for finding in findings if finding.severity == "error"]


def caught(findings, rule, subject, severity="error"):
    """The finding of this rule that names `subject`."""
    for finding in findings:
        if (finding.rule, finding.severity) == (rule, severity) and subject in finding.subject:
            assert finding.fix or severity in ("info", "unchecked")
            return finding
    raise AssertionError(f"No {severity} of {rule} names {subject}: {findings}")


def run_peer(python, tool, models, out, cases):
    """Have another tool quantize tiny models. Returns the checkpoints, by case."""
    command = [str(word) for word in (PEER_TOOLS, tool, models, out, *cases)]
    settings = {"HF_HUB_OFFLINE": "1", "TORCHDYNAMO_DISABLE": "1", "CUDA_VISIBLE_DEVICES": ""}

    def run_here():
        os.environ.update(settings)
        os.chdir(out)
        sys.argv = command
        runpy.run_path(command[0], run_name="__main__")

    if python == sys.executable:
        with forked(run_here, out / "log") as process:
            assert exit_code(process) == 0
    else:
        done = subprocess.run(
            [python, *command], cwd=out, env=os.environ | settings, capture_output=True
        )
        assert done.returncode == 0, done.stderr.decode()[-3000:]
    return {
        case: Checkpoint(out / f"{tool}-{case.replace(':', '-')}", models / case.split(":")[0])
        for case in cases
    }


def flatten(checks):
    return [finding for findings in checks.values() for finding in findings]
