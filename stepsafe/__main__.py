import sys

from stepsafe.cli import main

sys.exit(main())
