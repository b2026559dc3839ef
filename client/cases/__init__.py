"""Case tables: reading one, spreading its cases over the pool, and writing their results."""
