"""Checks that do not rest on a replay of the same kernel. See docs/second-opinions.md."""
