"""The client's side of each job kind."""
