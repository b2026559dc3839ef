"""References for fused ops of other packages, written from their documented maths."""
