"""Watches a training run: checks each step's figures, and audits a replay of the steps that call for it."""
