"""The MindSpore adapter. Only importing one of its parts imports MindSpore."""
