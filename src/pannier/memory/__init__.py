"""What the machine has, and the pure planner that decides what fits where."""
