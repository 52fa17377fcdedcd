"""`python -m t2da`."""

from t2da.cli import main

main()
