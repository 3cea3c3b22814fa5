"""Ollama's model store: names, blobs, manifests, Modelfiles and creating models."""
