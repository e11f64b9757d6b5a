"""`python -m bitlathe`."""

from bitlathe.cli.main import main

main()
