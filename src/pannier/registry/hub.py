"""One model repository on Hugging Face, through the Hub's HTTP API."""

import contextlib
import hashlib
import os
import re
from pathlib import Path
from urllib.parse import quote

import httpx
import msgspec

from pannier.core.errors import BadRequestError, PannierError
from pannier.core.settings import read_variable
from pannier.registry.http import Host, RemoteError, RemoteFile
from pannier.store.manifest import digest_of
from pannier.store.names import ModelName

# The Hub lists a thousand files a page, and allows a hundred thousand in a repository.
_MOST_PAGES = 200


class _Lfs(msgspec.Struct, frozen=True):
    oid: str


class HubFile(msgspec.Struct, frozen=True):
    path: str
    type: str = "file"
    size: int = 0
    # Git's hash of the file, or of its pointer if `lfs` has the SHA-256 of the content.
    oid: str = ""
    lfs: _Lfs | None = None


class Hub(Host):
    def __init__(self, client: httpx.AsyncClient, name: ModelName, token: str) -> None:
        self.origin = (read_variable("HF_ENDPOINT") or "https://huggingface.co").rstrip("/")
        if not re.fullmatch(r"https?://[^\s?#]+", self.origin):
            raise BadRequestError(f"HF_ENDPOINT must be an http(s) URL, not {self.origin!r}")
        super().__init__(client, f"{self.origin}/")
        self.name, self.token = name, token
        with contextlib.suppress(ValueError):
            patience = float(read_variable("HF_HUB_DOWNLOAD_TIMEOUT"))
            self.stall_seconds = max(self.stall_seconds, patience)

    async def files(self) -> dict[str, HubFile]:
        url = f"api/models/{self.name.repository}/tree/main?recursive=true"
        files: dict[str, HubFile] = {}
        for _ in range(_MOST_PAGES):
            response, page = await self.fetch("GET", url)
            try:
                listed = msgspec.json.decode(page, type=list[HubFile])
            except msgspec.DecodeError as error:
                raise RemoteError(f"{self.url.host} sent an invalid file list: {error}") from None
            files |= {file.path: file for file in listed if file.type == "file"}
            if not (url := response.links.get("next", {}).get("url", "")):
                break
        return files

    async def read(self, file: HubFile) -> bytes:
        """A small file, verified."""
        _, data = await self.fetch("GET", self._location(file))
        as_git = hashlib.sha1(b"blob %d\0%b" % (len(data), data), usedforsecurity=False).hexdigest()
        if file.oid != as_git and (not file.lfs or digest_of(data) != f"sha256:{file.lfs.oid}"):
            raise RemoteError(f"digest mismatch: {file.path} arrived damaged; pull again")
        return data

    async def remote(self, file: HubFile) -> RemoteFile:
        if not file.lfs:
            digest = digest_of(await self.read(file))
        elif re.fullmatch("[0-9a-f]{64}", file.lfs.oid):
            digest = f"sha256:{file.lfs.oid}"
        else:
            # The Hub masks the hashes of a gated repository.
            raise PannierError(f"{file.path} is gated; {self.advice(403)}", 403)
        return RemoteFile(self, self._location(file), digest, file.size, file.path)

    def advice(self, status: int) -> str:
        if status not in (401, 403, 404):
            return ""
        return (
            f"check the name {self.name.repository}; if it is private or gated, get access on "
            "Hugging Face and set HF_TOKEN where the server runs"
        )

    def _location(self, file: HubFile) -> str:
        return f"{self.name.repository}/resolve/main/{quote(file.path)}"


def hub_token() -> str:
    """HF_TOKEN, or else the token that `hf auth login` saved."""
    if token := read_variable("HF_TOKEN"):
        return token
    cache = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache")
    home = Path(read_variable("HF_HOME") or cache / "huggingface")
    with contextlib.suppress(OSError, ValueError, RuntimeError):
        return (
            Path(read_variable("HF_TOKEN_PATH") or home / "token").expanduser().read_text().strip()
        )
    return ""
