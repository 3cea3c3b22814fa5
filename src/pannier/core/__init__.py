"""Plain data shared by every package: requests, events, options, errors and worker messages."""
