"""Lets `python -m streamiforest` run the command."""

import sys

from streamiforest.cli import main

sys.exit(main())
