"""Marks in a cell's output that more than one part of `lib` writes."""

WAITING = "○ {} is waiting for you. Replace the ... and run this cell again."  # a blank exercise


def here(value: object) -> str:
    """Mark `value`, such as a time, as belonging to this machine. nbval skips what is marked."""
    return f"‹{value}›"
