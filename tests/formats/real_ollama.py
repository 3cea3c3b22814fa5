"""A private Ollama that converts and runs what the checks give it."""

import contextlib
import hashlib
import json

import httpx

from tests.support.reference import REFERENCE, copy_store, ollama_server


class Ollama:
    def __init__(self, http, store):
        self.http, self.store = http, store

    def post(self, route, **body):
        response = self.http.post(f"/api/{route}", json={"stream": False, **body})
        assert response.is_success, response.text
        return response.json()

    def create(self, name, files, **options):
        """Returns the blob that holds the new model's weights."""
        digests = {}
        for file, path in files.items():
            data = path.read_bytes()
            digests[file] = "sha256:" + hashlib.sha256(data).hexdigest()
            self.http.post(f"/api/blobs/{digests[file]}", content=data).raise_for_status()
        self.post("create", model=name, files=digests, **options)
        manifest = self.store / "manifests/registry.ollama.ai/library" / name / "latest"
        layers = json.loads(manifest.read_text())["layers"]
        (digest,) = (layer["digest"] for layer in layers if layer["mediaType"].endswith(".model"))
        return self.store / "blobs" / digest.replace(":", "-")

    def next_token(self, model, prompt, **body):
        options = {"temperature": 0, "num_predict": 1, "num_ctx": 2048, "num_thread": 1}
        settings = {"raw": True, "logprobs": True, "top_logprobs": 5, "options": options}
        return self.post("generate", model=model, prompt=prompt, **settings, **body)


@contextlib.contextmanager
def real_ollama(folder):
    store = copy_store(REFERENCE / "store", folder / "store")
    with (
        ollama_server(store, folder / "home") as url,
        httpx.Client(base_url=url, timeout=120, trust_env=False) as http,
    ):
        yield Ollama(http, store)
