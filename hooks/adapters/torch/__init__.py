"""The PyTorch adapter. Importing this package does not import PyTorch; importing one of its parts does."""
