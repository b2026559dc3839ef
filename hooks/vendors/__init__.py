"""The kinds of device. Each vendor is a plug-in, and nothing here imports NumPy or a framework."""
