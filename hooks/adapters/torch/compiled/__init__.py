"""Records, replays and recompiles the regions of `torch.compile`, and the graphs of `torch.export`."""
