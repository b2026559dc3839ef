"""Follows a training run at almost no cost, and makes one of its steps again.

Interception ──► Tape: the calls outside any module ──► Replay, under an audit or from a file
      └────────► Steps: norms after each backward pass, read before each update ──► Listener
"""
