"""The NumPy adapter. Importing this package does not import NumPy; importing one of its parts does."""
