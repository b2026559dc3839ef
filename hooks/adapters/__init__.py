"""One folder for each framework. No other code imports a framework."""
