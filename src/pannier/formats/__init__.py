"""Model files: GGUF headers, Ollama's GGUF dialects and safetensors conversion."""
