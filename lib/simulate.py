"""`python -m lib.simulate` is another name for the `drygpu` command."""

from drygpu.cli.main import main

if __name__ == "__main__":
    main()
