"""Running the Go and Jinja templates that come with models."""
