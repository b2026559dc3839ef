"""What is amiss with one correct result: a NaN or Inf, or a loss of precision."""
