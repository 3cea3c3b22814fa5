"""Talking with a model, for `pannier run`."""
