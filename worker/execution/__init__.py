"""Inside a worker process: takes one request at a time, runs it, and undoes what it left."""
