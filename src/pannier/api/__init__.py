"""Wire codecs and routes."""
