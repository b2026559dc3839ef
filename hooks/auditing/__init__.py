"""The audit's engine: it has each record judged, and gathers the findings."""
