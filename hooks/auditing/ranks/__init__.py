"""An audit of a job with ranks. Each rank is audited alone, and the outcomes are merged afterwards."""
