"""Reports: in a terminal, as JSON, as a page and as repro scripts."""
