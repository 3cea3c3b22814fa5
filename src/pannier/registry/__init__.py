"""Moving models to and from other machines: Ollama's registry protocol, and Hugging Face."""
