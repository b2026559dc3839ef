"""The clean process in which calls are replayed and judged."""
