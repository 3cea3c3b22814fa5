"""Reading a streamed reply as content, thinking and tool calls."""
