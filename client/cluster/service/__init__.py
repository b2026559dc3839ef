"""A cluster that outlives its clients: what `opscope up` and `opscope broker` run."""
