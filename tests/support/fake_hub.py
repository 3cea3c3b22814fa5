"""A loopback stand-in for Hugging Face's file listing, downloads and Ollama registry."""

import hashlib
import json
import re

from tests.support.fake_registry import FakeRegistry

PAGE = 4


class FakeHub(FakeRegistry):
    def __init__(self):
        super().__init__()
        self.repositories = {}
        # Set, every repository is private to the holder of this token.
        self.access_token = None

    def host(self, repository, files):
        """Takes each file's bytes by its path, and gives the name to pull."""
        self.repositories[repository] = dict(files)
        return f"hf.co/{repository}"

    def answer(self, request):
        if self.access_token and request.headers["Authorization"] != f"Bearer {self.access_token}":
            return 401, {}, b'{"error": "Invalid username or password."}'
        if request.path.startswith("/v2/"):
            return super().answer(request)
        route = r"(?:/api/models)?/([^/]+/[^/]+)/(tree|resolve)/main/?(.*)"
        repository, action, path = re.fullmatch(route, request.path).groups()
        if repository not in self.repositories:
            return 404, {}, b'{"error": "Repository not found"}'
        files = self.repositories[repository]
        if action == "tree":
            return self._page(request, [_listing(*item) for item in files.items()])
        if self.storage and _is_large(path):
            return self.storage.redirect(files[path])
        return self.file(request, files[path])

    def _page(self, request, listing):
        start = int(request.query.get("cursor", [0])[0])
        following = f'<{self.url}{request.path}?cursor={start + PAGE}>; rel="next"'
        headers = {"Link": following} if start + PAGE < len(listing) else {}
        return 200, headers, json.dumps(listing[start : start + PAGE]).encode()


def _is_large(path):
    return path.endswith((".gguf", ".safetensors"))


def _listing(path, data):
    entry = {"type": "file", "path": path, "size": len(data)}
    if _is_large(path):
        return entry | {"oid": "0" * 40, "lfs": {"oid": hashlib.sha256(data).hexdigest()}}
    return entry | {"oid": hashlib.sha1(b"blob %d\0%b" % (len(data), data)).hexdigest()}
