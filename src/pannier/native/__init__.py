"""Every call into llama.cpp. Only worker processes import this package."""
