"""`python -m pairing`."""

from pairing.cli.main import main

main()
