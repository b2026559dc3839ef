"""What opscope asks of a framework, and the registry that finds the adapter that answers."""
