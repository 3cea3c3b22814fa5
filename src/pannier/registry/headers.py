"""Stand-ins for remote GGUF files: the true header and size, with a hole for the tensors."""

import io
from pathlib import Path

from pannier.core.errors import BadRequestError
from pannier.core.files import Blob
from pannier.core.sizes import MIB
from pannier.formats.gguf import read_header
from pannier.registry.http import LOOKUP_TRIES, RemoteFile, read_up_to, retrying
from pannier.store.disk import in_thread
from pannier.store.manifest import digest_of

_FIRST_READ = MIB


async def header_only(file: RemoteFile, folder: Path) -> Blob:
    """Reads twice as much each time until the header is whole, since nothing gives its length."""
    start = b""
    while True:
        end = min(max(_FIRST_READ, 2 * len(start)), file.size)
        more = await _read(file, len(start), end)
        start += more
        source = io.BytesIO(start)
        try:
            header = await in_thread(read_header, source)
        except BadRequestError:
            ran_out = start.startswith(b"GGUF") and source.tell() == len(start)
            if not (ran_out and more and len(start) < file.size):
                raise
        else:
            return await in_thread(_write, start[: header.data_offset], file.size, folder)


async def _read(file: RemoteFile, start: int, end: int) -> bytes:
    async def attempt() -> bytes:
        async with file.host.open("GET", file.url, {"Range": f"bytes={start}-{end - 1}"}) as reply:
            if reply.status_code == 206:
                return await read_up_to(reply, end - start)
            return (await read_up_to(reply, end))[start:]

    return await retrying(attempt, LOOKUP_TRIES)


def _write(header: bytes, size: int, folder: Path) -> Blob:
    # Not the real file's digest: nothing derived from the hole may be cached under that.
    digest = digest_of(header)
    path = folder / digest.replace(":", "-")
    with path.open("wb") as file:
        file.write(header)
        file.truncate(size)
    return Blob(digest, str(path), size)
