import sys

from tecore.cli import main

sys.exit(main())
