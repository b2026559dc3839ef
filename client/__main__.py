"""`python -m opscope.client` is the `opscope` command."""

import sys

from opscope.client.cli.main import main

sys.exit(main())
