"""`python -m raytrain` runs the command line."""

from raytrain.cli import main

main()
