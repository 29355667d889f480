"""`python -m drygpu` is the `drygpu` command."""

from drygpu.cli.main import main

if __name__ == "__main__":
    main()
