"""The face of the store and the registries: everything the server does with models at rest."""

import builtins
import functools
from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import Any

from pannier.core.errors import NotFoundError
from pannier.core.files import ModelFiles
from pannier.core.settings import Settings
from pannier.service.describe import list_models, show_model
from pannier.service.model import Model, load_model
from pannier.store.contents import Contents, read_contents
from pannier.store.disk import explained, in_thread
from pannier.store.health import find_damage, find_notices
from pannier.store.manifests import Entry
from pannier.store.names import parse_name, refuse_cloud
from pannier.store.store import Store

_REMEMBERED_MODELS = 128


class Library:
    def __init__(
        self,
        settings: Settings,
        quantize: Callable[[Path, Path, str], Awaitable[None]],
        preflight: Callable[[str, ModelFiles], Awaitable[str | None]],
    ) -> None:
        self._store = Store(settings.models, prune=not settings.noprune)
        self._explained = functools.partial(explained, settings.models)
        self._resolved: dict[str, tuple[Entry, Model]] = {}

    async def resolve(self, name: str) -> Model:
        """Costs one `stat` when the name was resolved before and its manifest has not changed."""
        known = self._resolved.pop(name, None)
        if known is None or not known[0].is_current():
            with self._explained():
                contents = await in_thread(self._contents, name)
                known = contents.entry, await in_thread(load_model, self._store.blobs, contents)
        self._resolved[name] = known
        if len(self._resolved) > _REMEMBERED_MODELS:
            del self._resolved[next(iter(self._resolved))]
        return known[1]

    async def list(self) -> builtins.list[dict[str, Any]]:
        return await in_thread(list_models, self._store)

    async def show(self, name: str, verbose: bool = False) -> dict[str, Any]:
        with self._explained():
            contents = await in_thread(self._contents, name)
            return await in_thread(show_model, self._store.blobs, contents, verbose)

    async def health(self, verify: bool = False) -> builtins.list[str]:
        with self._explained():
            return await find_damage(self._store, verify=verify)

    def notices(self) -> builtins.list[str]:
        return find_notices(self._store.root)

    def _contents(self, text: str) -> Contents:
        name = parse_name(text)
        try:
            return read_contents(self._store.blobs, self._store.read(name))
        except NotFoundError:
            if name.in_cloud:
                raise refuse_cloud(name) from None
            raise NotFoundError(f"model '{text.strip()}' not found") from None
