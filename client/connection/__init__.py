"""A client's connection to the broker, and its requests that are under way."""
