"""Speed and memory targets, each measured against a peer or a plan in the same run."""
