"""Checks that do not rest on a replay of the same kernel. See docs/judging.md."""
