"""The recorder: it turns a running program's ops into records, and hands them to a sink."""
