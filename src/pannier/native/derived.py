"""Files made from a blob and kept in the cache folder, which is always safe to delete."""

import os
from pathlib import Path

from pannier.core.errors import PannierError
from pannier.core.files import Blob
from pannier.core.version import VERSION
from pannier.formats.rewrite import Rewrite


def derived_file(blob: Blob, kind: str, rewrite: Rewrite, *, data: bool) -> Path:
    """The rewrite as a file. Without `data` its tensors are a hole, enough for a dry run."""
    name = f"{blob.digest.replace(':', '-')}-{VERSION}-{kind}{'' if data else '-header'}.gguf"
    path = Path(os.environ["PANNIER_CACHE"]) / "derived" / name
    try:
        if not (path.exists() and path.stat().st_size == rewrite.size):
            path.parent.mkdir(parents=True, exist_ok=True)
            rewrite.write(path, data=data)
    except OSError as error:
        raise PannierError(
            f"cannot write {path}: {error.strerror}; free some space or set PANNIER_CACHE"
        ) from None
    finally:
        rewrite.close()
    return path
