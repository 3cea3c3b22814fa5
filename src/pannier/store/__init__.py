"""Ollama's model store: names, blobs, manifests, Modelfiles, and making models from files."""
