"""The batching loop, behind a narrow backend protocol."""
