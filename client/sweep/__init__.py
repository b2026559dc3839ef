"""The client's side of `opscope sweep`: which cells there are, how each fared, and the support matrix."""
