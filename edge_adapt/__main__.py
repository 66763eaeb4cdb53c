import sys

from edge_adapt.cli import main

sys.exit(main())
