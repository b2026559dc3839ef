"""The MindSpore adapter. Importing this package does not import MindSpore; importing one of its parts does."""
