"""`python -m regiontensor`, which is also how torchrun starts it."""

from regiontensor.cli import main

if __name__ == "__main__":
    raise SystemExit(main())
