"""A quick audit, which judges each kind of call once and samples its repeats."""
