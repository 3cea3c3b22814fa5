"""Writing the grammars that hold a reply to a schema or a tool call."""
