"""Refuse up front what would otherwise fail on the load test's servers, after all the work."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from rich.filesize import decimal

from quant_pipeline.checkpoint.config import Config
from quant_pipeline.checkpoint.files import read_config
from quant_pipeline.devices.gpus import allowed_gpus
from quant_pipeline.engines.advice import Conflict
from quant_pipeline.engines.serving import refuse_unservable
from quant_pipeline.engines.sharding import count_obstacles
from quant_pipeline.errors import Refusal
from quant_pipeline.preflight.estimates import estimate
from quant_pipeline.schema.facts import RecipeFacts
from quant_pipeline.schema.request import Request
from quant_pipeline.serving.launcher import Launchers
from quant_pipeline.serving.selection import installations


def refuse_unservable_here(request: Request, folder: Path, launchers: Launchers) -> None:
    """Refuse a request that a configured engine can't serve on this machine's GPU."""
    config, gpus = read_config(folder), allowed_gpus(request.device)
    refuse_uneven_original(request, config)
    gpu = gpus and (gpus[0].capability or gpus[0].name)
    servers = dict.fromkeys(_on_gpus(request, launchers), gpu) if gpu else {}
    # Checking mixed formats, or giving advice on a conflict, needs the model's layers and their
    # dimensions. In other cases the config is enough, which saves importing torch.
    if not request.layer and not (request.has_budget and servers):
        with suppress(Conflict):
            refuse_unservable(request, config, servers)
            return
    from quant_pipeline.models.inventory import take_inventory
    from quant_pipeline.models.skeleton import trusting_remote_code
    from quant_pipeline.planning.feasibility import select

    with trusting_remote_code(request.trust_remote_code):
        select(request, config, take_inventory(folder), servers)


def server_shortages(
    request: Request, facts: RecipeFacts, launchers: Launchers
) -> Iterator[Refusal]:
    """Yield a refusal if a server has too few GPUs, or too little memory even for the weights."""
    gpus = allowed_gpus(request.device)
    if not gpus or not (servers := " and ".join(_on_gpus(request, launchers))):
        return
    elsewhere = f"a machine on which {servers} is not configured, for the verdict `contract`"
    needs, gpu_bytes = estimate(request, facts), max(gpu.total_bytes for gpu in gpus)
    loads = [("export", "--tp", request.tp, needs.bytes)]
    if request.compare_original or request.has_tasks_or_answers or request.original_tp:
        original = "original, to compare with,"
        loads.append((original, "--original-tp", request.original_gpus, needs.source_bytes))
    for what, flag, count, size in loads:
        if len(gpus) < count:
            yield Refusal(
                f"{flag} {count} needs as many GPUs to load-test {servers}, and this run may use "
                f"{len(gpus)}.",
                f"Use a smaller {flag}, more GPUs, or {elsewhere}.",
            )
            return
        if size > gpu_bytes * count and not request.ignore_estimates:
            larger = (2**power for power in range(len(gpus).bit_length()))
            choices = [f"{flag} {tp}" for tp in larger if size <= gpu_bytes * tp][:1]
            yield Refusal(
                f"The {what} takes about {decimal(size)}, and {servers} would have "
                f"{decimal(gpu_bytes * count)} on {count} GPU(s) to load it.",
                f"Use {', or '.join([*choices, 'larger GPUs', elsewhere])}. "
                "--ignore-estimates tries anyway.",
            )
            return


def refuse_uneven_original(request: Request, config: Config) -> None:
    if request.original_tp:
        deployment = replace(request.deployment, tp=request.original_tp)
        for reason in count_obstacles(config, deployment).values():
            raise Refusal(
                f"With --original-tp {request.original_tp}, the model's {reason}.",
                "Choose a size that divides that number.",
            )


def _on_gpus(request: Request, launchers: Launchers) -> list[str]:
    return [
        name
        for name, installation in installations(request, launchers).items()
        if installation.is_real
    ]
