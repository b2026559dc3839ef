"""The user's code, as it travels to a worker and is imported there."""
