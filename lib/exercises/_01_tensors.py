"""The exercises of notebook 01."""

import torch

from lib.exercises._checker import Exercise, Hint

_FORMATS = {  # by exponent bits and fraction bits
    (5, 10): torch.float16,
    (8, 7): torch.bfloat16,
    (5, 2): torch.float8_e5m2,
    (4, 3): torch.float8_e4m3fn,
    (8, 23): torch.float32,
}


def _count_until_stuck(E: int, F: int) -> float:
    total = 0.0
    while (following := torch.tensor(total + 1).to(_FORMATS[E, F]).item()) != total:
        total = following
    return total


EXERCISES = {
    "tensor_gb": Exercise(
        cases=[
            dict(shape=(128_256, 8192), dtype=torch.bfloat16),
            dict(shape=(32, 4096, 4096), dtype=torch.float32),
            dict(shape=(70_000_000_000,), dtype=torch.float8_e4m3fn),
        ],
        measure=lambda shape, dtype: torch.empty(shape, dtype=dtype, device="meta").nbytes / 1e9,
        tolerance=1e-5,
        quantity="GB",
        hints=[
            Hint("That is in GiB. A GB is 10⁹ bytes.", lambda t: t.gave(t.right * 1e9 / 2**30)),
            Hint(
                "That is in bytes, and the question asks for GB.", lambda t: t.gave(t.right * 1e9)
            ),
            Hint("You counted bits. There are 8 in a byte.", lambda t: t.gave(t.right * 8)),
            Hint(
                "You counted elements. Multiply by the bytes in each.",
                lambda t: t.gave(t.right / t.dtype.itemsize),
            ),
            Hint(
                "Only float32 takes 4 bytes. Ask the dtype.",
                lambda t: t.gave(t.right * 4 / t.dtype.itemsize),
            ),
        ],
    ),
    "largest_value": Exercise(
        cases=[dict(E=E, F=F) for E, F in [(5, 10), (5, 2), (8, 7), (8, 23)]],
        measure=lambda E, F: torch.finfo(_FORMATS[E, F]).max,
        hints=[
            Hint(
                "The exponent of all ones is reserved. Use the one below it.",
                lambda t: t.gave(2 * t.right),
            ),
            Hint(
                "That is the largest power of two. Now fill the fraction with ones.",
                lambda t: t.gave(t.right / (2 - 2**-t.F)),
            ),
            Hint(
                "Nearly. A fraction of all ones falls one step short of the next power of two.",
                lambda t: t.gave(2 * t.right / (2 - 2**-t.F)),
            ),
            Hint(
                "Subtract the bias, 2^(E − 1) − 1, from the exponent.",
                lambda t: not t.yours.ndim and bool(t.yours.log2() > 1.9 * 2 ** (t.E - 1) - 3),
            ),
        ],
    ),
    "counting_stops_at": Exercise(
        cases=[dict(E=E, F=F) for E, F in [(8, 7), (5, 10), (5, 2), (4, 3)]],
        measure=_count_until_stuck,
        hints=[
            Hint(
                "From there on the step is exactly 1, which is still fine. Where does it become 2?",
                lambda t: t.gave(t.right / 2),
            ),
            Hint(
                "That is where the range ends. The resolution runs out long before.",
                lambda t: bool((t.yours > 10 * t.right).all()),
            ),
        ],
    ),
}
