"""Large calls, which are judged with less time and memory than one float64 replay of the whole takes."""
