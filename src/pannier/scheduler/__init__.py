"""Who is loaded, who waits and who is evicted; supervising workers."""
