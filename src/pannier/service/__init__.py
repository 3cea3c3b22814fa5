"""The one request pipeline behind every API."""
