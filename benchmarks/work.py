"""Run benchmark rows in a work folder that keeps finished rows, so that a run can be resumed."""

import json
import random
import shutil
import subprocess
import sys
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from tempfile import TemporaryDirectory
from threading import Lock
from typing import Any

from benchmarks.peers.job import Job
from benchmarks.process import ROOT, measure
from benchmarks.protocol import EXPECTED, Protocol
from benchmarks.rows import OURS, Row
from quant_pipeline.errors import Refusal

# Each tool's script, and whether it needs the peers' environment.
SCRIPTS = {
    "llm-compressor": ("llm_compressor", True),
    "auto-round": ("auto_scheme", True),
    "modelopt": ("auto_quantize", False),
    "plans": ("plans", False),
}


@dataclass
class Work:
    folder: Path
    protocol: Protocol
    # Held while writing the files that rows share.
    _shared: Lock = field(default_factory=Lock)

    def __post_init__(self) -> None:
        self.folder.mkdir(parents=True, exist_ok=True)
        record = self.folder / "protocol.json"
        stored = json.loads(record.read_text()) if record.exists() else {}
        if changed := [
            key for key, now in asdict(self.protocol).items() if stored.get(key, now) != now
        ]:
            cause = f"{self.folder} holds a run with other settings: {', '.join(changed)}."
            raise Refusal(cause, "Choose another --work.")
        record.write_text(json.dumps(asdict(self.protocol)))

    def result(self, row: Row) -> dict[str, Any] | None:
        file = self._folder(row) / "run.json"
        return json.loads(file.read_text()) if file.exists() else None

    def forget(self, row: Row) -> None:
        for folder in (self._folder(row), self.home(row)):
            shutil.rmtree(folder, ignore_errors=True)

    def run(self, row: Row) -> None:
        folder = self._folder(row)
        shutil.rmtree(folder, ignore_errors=True)
        folder.mkdir(parents=True)
        self._tokens(row)  # Too little data is refused before any work.
        result = self._run_ours(row) if row.tool == OURS else self._run_script(row)
        if result["exit_status"] != 0:
            result.setdefault("error", _last_lines(folder, 1))
        self._keep(row, result)

    def score(self, row: Row) -> None:
        result = self.result(row)
        if result is None or "checkpoint" not in result or result.keys() & {"score", "error"}:
            return
        try:
            result["score"] = self.compare([row])[row]
        except Refusal as refusal:
            result["error"] = refusal.cause
        else:
            result["bits"] = float(_call("bits", self.protocol.model, result["checkpoint"]))
        self._keep(row, result)

    def compare(self, rows: list[Row]) -> dict[Row, dict[str, Any]]:
        """Return what `compare --with` prints for each row. It runs only the new checkpoints."""
        protocol = self.protocol
        by_checkpoint = {(self.result(row) or {})["checkpoint"]: row for row in rows}
        command = [sys.executable, "-m", "quant_pipeline", "compare", protocol.model, "--json"]
        command += [f"--evaluation={protocol.evaluation}", f"--samples={protocol.windows}"]
        command += [f"--length={protocol.length}", f"--device={protocol.device}"]
        command += [f"--with={checkpoint}" for checkpoint in by_checkpoint]
        with TemporaryDirectory() as name:
            folder, home = Path(name), str(self.folder / "homes" / "compare")
            if measure(command, protocol, folder, QUANT_PIPELINE_HOME=home)["exit_status"]:
                raise Refusal(
                    f"Scoring: {_last_lines(folder, 2)}", "Run its rows again with --redo."
                )
            printed = map(json.loads, (folder / "stdout").read_text().splitlines())
        return {by_checkpoint[one["checkpoint"]]: one for one in printed}

    def _protocol(self, row: Row) -> Protocol:
        """Return the protocol with the row's own sample count and shuffled calibration data."""
        text = Path(self.protocol.calibration)
        if row.seed:
            lines = text.read_text(encoding="utf-8").splitlines()
            random.Random(row.seed).shuffle(lines)
            text = self._folder(row) / "calibration.jsonl"
            text.write_text("\n".join(lines), encoding="utf-8")
        samples = row.samples or self.protocol.samples
        return replace(self.protocol, calibration=str(text), samples=samples)

    def _tokens(self, row: Row) -> list[list[int]]:
        """Return the row's calibration tokens, which rows with the same data share."""
        protocol = self._protocol(row)
        file = self.folder / f"tokens-{protocol.samples}-{row.seed}.json"
        with self._shared:
            if not file.exists():
                file.write_text(_call("protocol", json.dumps(asdict(protocol))))
        return json.loads(file.read_text())

    def _run_script(self, row: Row) -> dict[str, Any]:
        protocol, folder = self._protocol(row), self._folder(row)
        script, needs_peers = SCRIPTS[row.tool]
        with self._shared:
            # The scripts that run in our environment score their models in memory.
            if not (needs_peers or (self.folder / EXPECTED).exists()):
                _call("score", str(self.folder))
            python = peers_python() if needs_peers else sys.executable
        job = Job(
            protocol.model,
            row.method,
            row.format,
            protocol.int4_group,
            row.bits,
            protocol.device,
            str(folder),
            self._tokens(row),
            protocol.widen,
            protocol.fuse,
        )
        (folder / "job.json").write_text(json.dumps(asdict(job)))
        command = [python, "-m", f"benchmarks.peers.{script}", str(folder / "job.json")]
        result: dict[str, Any] = measure(command, protocol, folder)
        if result["exit_status"] == 0:
            result |= json.loads((folder / "facts.json").read_text())
        return result

    def _run_ours(self, row: Row) -> dict[str, Any]:
        protocol, folder, home = self._protocol(row), self._folder(row), self.home(row)
        options = {
            "format": row.format,
            "method": row.method,
            "rotate": row.rotate,
            "engine": row.engine,
            "bits": None if row.active else row.bits,
            "active-bits": self._active_budget(row) if row.active else None,
            "max-kl": row.max_kl,
            "calibration": protocol.calibration,
            "samples": protocol.samples,
            "length": protocol.length,
            "device": protocol.device,
        }
        command = [sys.executable, "-m", "quant_pipeline", "run", protocol.model, "--json"]
        command += [f"--{name}={value}" for name, value in options.items() if value is not None]
        command.append("--fold" if row.fold else "--no-fold")
        result: dict[str, Any] = measure(command, protocol, folder, QUANT_PIPELINE_HOME=str(home))
        if not (lines := (folder / "stdout").read_text().splitlines()):
            return result
        run = json.loads(lines[-1])
        if errors := [
            finding["message"] for finding in run["findings"] if finding["severity"] == "error"
        ]:
            return result | {"error": errors[0]}
        export = json.loads(_newest(home, "artifacts/export/*/manifest.json").read_text())
        stages = ("calibrated_model", *["mixed_precision_search"] * row.mixed)
        return result | {
            # The compressed-tensors layout, if there are two.
            "checkpoint": min(run["checkpoints"].items())[1],
            "quantize_cpu_seconds": sum(run["cpu_seconds"][stage] for stage in stages),
            "stage_cpu_seconds": run["cpu_seconds"],
            "reused": run["reused"],
            "routing_changed": run["routing_changed"],
            "reported_kl": run["kl"],
            "codes": str(_newest(home, "codes.json").parent),
            "active_bits": export["outcome"]["facts"].get("active_bits"),
        }

    def _active_budget(self, row: Row) -> float:
        other = replace(row, active=False)
        if "active_bits" not in (result := self.result(other) or {}):
            raise Refusal(f"{row.name} takes its budget from {other.name}.", "Run that row first.")
        return result["active_bits"]

    def _folder(self, row: Row) -> Path:
        return self.folder / "rows" / row.name

    def home(self, row: Row) -> Path:
        """Return the row's home folder, which rows that differ only in their budget share."""
        return self.folder / "homes" / (row.spec + "-mixed" * row.mixed)

    def _keep(self, row: Row, result: dict[str, Any]) -> None:
        (self._folder(row) / "run.json").write_text(json.dumps(result, indent=1))


def _newest(folder: Path, pattern: str) -> Path:
    return max(folder.rglob(pattern), key=lambda file: file.stat().st_mtime)


def _last_lines(folder: Path, count: int) -> str:
    return " ".join((folder / "stderr").read_text().strip().splitlines()[-count:]) or "no message"


def _call(module: str, *arguments: str) -> str:
    """Run a module in its own process, as later children inherit this one's peak memory."""
    command = [sys.executable, "-m", f"benchmarks.{module}", *arguments]
    done = subprocess.run(command, cwd=ROOT, text=True, capture_output=True, check=False)
    if done.returncode:
        raise Refusal(done.stderr.strip(), "Finished rows are kept.")
    return done.stdout


def peers_python() -> str:
    subprocess.run(["make", "--silent", "peers"], cwd=ROOT, stdout=sys.stderr, check=True)
    return str(ROOT / ".venv-peers/bin/python")
