"""One repository of a Docker v2 registry, with Ollama's way of getting a token."""

import re
import secrets
import time
from dataclasses import dataclass

import httpx
import msgspec

from pannier.core.errors import BadRequestError, NotFoundError
from pannier.registry import identity
from pannier.registry.http import Host, RemoteError, RemoteFile
from pannier.store.disk import in_thread
from pannier.store.manifest import MANIFEST_TYPE, Layer, Manifest, decode_manifest, digest_of
from pannier.store.names import ModelName


class _Grant(msgspec.Struct):
    token: str = ""
    access_token: str = ""


class Registry(Host):
    def __init__(self, client: httpx.AsyncClient, origin: str, name: ModelName) -> None:
        super().__init__(client, f"{origin}/v2/{name.repository}/")
        self.name = name

    async def published(self) -> "Published":
        try:
            path = f"manifests/{self.name.tag}"
            response, raw = await self.fetch("GET", path, {"Accept": MANIFEST_TYPE})
        except RemoteError as error:
            if error.answer != 404:
                raise
            raise NotFoundError(
                f"model '{self.name}' not found on {self.name.host}; check its name and tag"
            ) from None
        claimed = response.headers.get("docker-content-digest", "")
        try:
            if claimed.startswith("sha256:") and claimed != digest_of(raw):
                raise ValueError("it does not match its digest")
            return Published(self, raw, decode_manifest(raw))
        except ValueError as error:
            raise RemoteError(f"{self.name.host} sent an invalid manifest: {error}") from None

    async def authenticate(self, refusal: httpx.Response) -> bool:
        scheme, _, rest = refusal.headers.get("www-authenticate", "").partition(" ")
        challenge = dict(re.findall(r'(\w+)="([^"]*)"', rest))
        # A refusal of the signature itself is final.
        if scheme.lower() != "bearer" or "nonce" in refusal.url.params:
            return False
        realm = httpx.URL(challenge.get("realm", ""))
        if not self.owns(realm):
            # Otherwise any registry could have us sign in to another on its behalf.
            raise RemoteError(f"{self.name.host} asks us to sign in elsewhere ({realm}); refused")
        url = realm.copy_merge_params(
            {
                "nonce": secrets.token_urlsafe(16),
                "scope": challenge.get("scope", "").split(),
                "service": challenge.get("service", ""),
                "ts": int(time.time()),
            }
        )
        signature = await in_thread(identity.authorization, str(url))
        _, reply = await self.fetch("GET", url, {"Authorization": signature})
        try:
            grant = msgspec.json.decode(reply, type=_Grant)
        except msgspec.DecodeError as error:
            raise RemoteError(f"{self.name.host} sent an invalid token: {error}") from None
        self.token = grant.token or grant.access_token
        return True

    def advice(self, status: int) -> str:
        if status in (401, 403):
            return (
                f"check the name, and that an account with access to {self.name.namespace} "
                f"has the key in {identity.key_path()}.pub"
            )
        return "this model needs a newer Pannier" if status == 412 else ""


@dataclass(frozen=True)
class Published:
    """A manifest, and the registry that has its blobs."""

    registry: Registry
    raw: bytes
    manifest: Manifest

    def file(self, layer: Layer) -> RemoteFile:
        path = f"blobs/{layer.digest}"
        return RemoteFile(self.registry, path, layer.digest, layer.size, layer.short)


def registry_of(client: httpx.AsyncClient, name: ModelName, insecure: bool) -> Registry:
    if name.scheme == "http" and not insecure:
        raise BadRequestError(f"{name.host} would be reached without encryption; add --insecure")
    return Registry(client, f"{'http' if insecure else 'https'}://{name.host}", name)
