"""Turning conversations into prompts, and replies into content, thinking and tool calls."""
