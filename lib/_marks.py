"""The mark on a value that differs from one machine to the next."""


def here(value: object) -> str:
    """Mark `value`, such as a time, as belonging to this machine. nbval skips what is marked."""
    return f"‹{value}›"
