import sys

from perfbisect.cli.main import main

sys.exit(main())
