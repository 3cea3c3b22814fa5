"""One module per command, or per family of small ones. `app` imports only the one it runs."""
