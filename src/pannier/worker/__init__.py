"""The process that holds one model, joining the engine to the native library."""
