"""Values as bytes, and back. Nothing here unpickles."""
