"""One node's part of a Spark job. Its arguments are the application's."""

import sys

from runyard_spark.main import main

if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
