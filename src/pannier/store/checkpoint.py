"""Which files of a folder or repository make up a model."""

import re
from collections.abc import Iterable
from pathlib import PurePosixPath

SHARD = re.compile(r"(?P<stem>.*)-(?P<number>\d{5})-of-(?P<count>\d{5})\.gguf", re.IGNORECASE)

_DESCRIPTIONS = ("*.json", "*.jinja", "*.model", "vocab.txt", "merges.txt")
# A sentence-transformers stage, such as 1_Pooling or 2_Dense.
_STAGE = re.compile(r"\d+_\w+")


def checkpoint_files(names: Iterable[str]) -> list[str]:
    """The safetensors weights and what describes them, or nothing if there are no such weights."""
    paths = [
        path
        for path in map(PurePosixPath, sorted(names))
        if not path.name.startswith(".")
        and (len(path.parts) == 1 or (len(path.parts) == 2 and _STAGE.fullmatch(path.parts[0])))
    ]
    weights = [path for path in paths if path.suffix == ".safetensors"]
    # Some repositories hold the weights twice, as Mistral's do in consolidated.safetensors.
    standard = [p for p in weights if re.fullmatch(r"model([-.]\D*\d+-of-\d+)?", p.stem)]
    if not weights:
        return []
    described = [path for path in paths if any(map(path.match, _DESCRIPTIONS))]
    return [str(path) for path in (standard or weights) + described]


def shard_names(name: str) -> list[str]:
    """All the files of the split GGUF that `name` is part of; just `name` if it is whole."""
    shard = SHARD.fullmatch(name)
    if not shard:
        return [name]
    before, after = name[: shard.start("number")], name[shard.end("number") :]
    return [f"{before}{number:05}{after}" for number in range(1, int(shard["count"]) + 1)]
