"""A model's description, as `pannier show` and a chat's `/show info` print it."""

import json
from collections.abc import Iterator

from pannier.cli.client import Json
from pannier.cli.output import columns

PARTS = ("license", "modelfile", "parameters", "system", "template")

Rows = list[list[str]]

_EXCERPT_LINES = 2
_EXCERPT_ITEMS = 3


def describe(shown: Json, *, verbose: bool = False) -> Iterator[str]:
    """The lines for a reply of /api/show."""
    sections = {
        "Model": _model(shown),
        "Capabilities": [[name] for name in shown.get("capabilities") or ()],
        "Projector": _projector(shown.get("projector_info") or {}),
        "Parameters": [line.split(None, 1) for line in shown.get("parameters", "").splitlines()],
        "Metadata": _metadata(shown.get("model_info") or {}) if verbose else [],
        "Tensors": _tensors(shown.get("tensors") or []) if verbose else [],
        "System": _excerpt(shown.get("system", "")),
        "License": _excerpt(shown.get("license", "")),
    }
    for title, rows in sections.items():
        if rows:
            yield from (f"  {title}", *columns(rows, indent=4), "")


def _model(shown: Json) -> Rows:
    details, facts = shown["details"], shown.get("model_info") or {}
    architecture = facts.get("general.architecture") or details.get("family")
    return _known(
        {
            "architecture": architecture,
            "parameters": details.get("parameter_size"),
            "context length": facts.get(f"{architecture}.context_length"),
            "embedding length": facts.get(f"{architecture}.embedding_length"),
            "quantization": details.get("quantization_level"),
            "requires": shown.get("requires"),
        }
    )


def _projector(facts: Json) -> Rows:
    architecture = facts.get("general.architecture")
    count = facts.get("general.parameter_count")
    return _known(
        {
            "architecture": architecture,
            "parameters": count and f"{count / 1e6:.2f}M",
            "embedding length": facts.get(f"{architecture}.vision.embedding_length"),
            "dimensions": facts.get(f"{architecture}.vision.projection_dim"),
        }
    )


def _known(facts: Json) -> Rows:
    return [[name, str(value)] for name, value in facts.items() if value]


def _metadata(facts: Json) -> Rows:
    return [[key, _brief(value)] for key, value in sorted(facts.items())]


def _brief(value: object) -> str:
    if isinstance(value, list) and len(value) > _EXCERPT_ITEMS:
        first = ", ".join(map(_brief, value[:_EXCERPT_ITEMS]))
        return f"[{first}, and {len(value) - _EXCERPT_ITEMS:,} more]"
    return json.dumps(value, ensure_ascii=False)


def _tensors(tensors: list[Json]) -> Rows:
    return [[tensor["name"], tensor["type"], str(tensor["shape"])] for tensor in tensors]


def _excerpt(text: str) -> Rows:
    lines = [[line.strip()] for line in text.splitlines() if line.strip()]
    return lines if len(lines) <= _EXCERPT_LINES else [*lines[:_EXCERPT_LINES], ["..."]]
