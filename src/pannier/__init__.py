"""Pannier: a local language-model server that replaces Ollama and knows its memory."""

from typing import TYPE_CHECKING

from pannier.core.version import VERSION as __version__  # noqa: F401, N811

if TYPE_CHECKING:
    from pannier.core.errors import PannierError
    from pannier.core.plan import Plan
    from pannier.hosting import plan, serve

__all__ = ["PannierError", "Plan", "plan", "serve"]


def __getattr__(name: str) -> object:
    # Every worker and every command imports this package, and none of them needs these names.
    if name not in __all__:
        raise AttributeError(f"module 'pannier' has no attribute {name!r}")
    from pannier import hosting

    return getattr(hosting, name)
