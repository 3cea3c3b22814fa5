"""Moving models: Ollama's registry protocol and Hugging Face."""
