"""The exit statuses of the `opscope` command."""

CLEAN = 0
FINDINGS = 1
USER_AT_FAULT = 2
CLUSTER_AT_FAULT = 3


class UsageError(Exception):
    """The command line is at fault. The message says what to change."""
