"""One module per family, each with `plan(checkpoint) -> Conversion`."""
