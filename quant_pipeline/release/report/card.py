"""The model card that every checkpoint carries, as its README.md."""

import shlex
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any

import yaml
from huggingface_hub import CardData, RepoCard

from quant_pipeline.checkpoint.file_names import CARD, is_licence
from quant_pipeline.checkpoint.parts import engine_plugins
from quant_pipeline.fs.files import list_files, replacing
from quant_pipeline.hub.names import is_on_hub, short_name
from quant_pipeline.release.report import beyond_kl, figures
from quant_pipeline.release.report.rendering import render
from quant_pipeline.schema import rules
from quant_pipeline.schema.facts import Facts
from quant_pipeline.schema.findings import Finding
from quant_pipeline.schema.request import Request

INHERITED = ("license", "license_name", "license_link", "language", "pipeline_tag")


def write_card(
    folder: Path, request: Request, facts: Facts, findings: Sequence[Finding] = ()
) -> None:
    """Write the card into one layout's folder, replacing the source's and keeping its licence."""
    originals = sorted(path for path in folder.iterdir() if path.name.lower() == CARD)
    original = originals[0].read_text(encoding="utf-8-sig", errors="replace") if originals else ""
    names = list_files(folder)
    inherited = _inherited_metadata(original, names)
    plugins = engine_plugins(original, names.__contains__)
    metadata: dict[str, Any] = inherited | {"tags": ["quant-pipeline", request.format, folder.name]}
    if is_on_hub(request.model):
        metadata |= {"base_model": request.model, "base_model_relation": "quantized"}
    engines = figures.engines_of(facts)
    texts = figures.headline_texts(facts)
    card = render(
        "card.md",
        metadata=CardData(**metadata).to_yaml() + "\n",
        request=request,
        model=short_name(request.model),
        layout=folder.name,
        licence=inherited.get("license_name") or inherited.get("license"),
        licence_files=sorted(filter(is_licence, names)),
        plugins="\n".join(shlex.join([option, file]) for file, option in plugins.items()),
        recipe=figures.recipe_texts(request, facts),
        quality={figures.MEASURES[name].label: text for name, text in texts.items()},
        how_measured=figures.how_measured(request, facts),
        engines={
            name: engine for name, engine in engines.items() if engine["layout"] == folder.name
        },
        other_engines={
            name: engine for name, engine in engines.items() if engine["layout"] != folder.name
        },
        verdicts=figures.VERDICTS,
        evidence=figures.evidence_text,
        **figures.task_texts(facts),
        **beyond_kl.template_values(facts),
        warnings=[
            finding
            for finding in findings
            if finding.severity == "warning" or finding.rule == rules.TOO_FEW_ITEMS.id
        ],
    )
    # Unlink the source's card rather than overwrite it: it may be a hard link into another
    # artifact.
    for path in originals:
        path.unlink()
    with replacing(folder / "README.md") as draft:
        draft.write_text(card, encoding="utf-8")


def _inherited_metadata(card: str, files: Collection[str]) -> dict[str, Any]:
    """Return the licence, language and pipeline tag from the source's model card."""
    if not card:
        return {}
    try:
        # `ModelCard` would also parse the evaluation results, and fail if they are malformed.
        metadata = RepoCard(card).data
    except (yaml.YAMLError, ValueError, TypeError, RecursionError):
        return {}
    # YAML reads Norwegian's code, `no`, as false.
    if isinstance(languages := metadata.get("language"), list):
        metadata["language"] = ["no" if code is False else code for code in languages]
    elif languages is False:
        metadata["language"] = "no"
    link = str(metadata.get("license_link"))
    if not link.startswith(("https://", "http://")):
        file = link.rpartition("/")[2]
        metadata["license_link"] = file if file in files else None
    return {key: metadata[key] for key in INHERITED if _is_plain(metadata.get(key))}


def _is_plain(value: Any) -> bool:
    items = value if isinstance(value, list) else [value]
    return bool(value) and all(isinstance(item, str) for item in items)
