"""Pannier's version, and the Ollama version whose API it matches."""

VERSION = "0.1.0"
OLLAMA_VERSION = "0.24.0"
