"""Runs an Azure ML parallel step: `work [ARGUMENT...]` on each node, then `collect RESULTS [APPEND_ROW_TO]` once."""

import sys

if __name__ == "__main__":
    from runyard_parallel.main import main

    sys.exit(main(sys.argv[1:]))
