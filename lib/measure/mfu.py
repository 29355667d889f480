"""Set a measured rate against a peak, and call the ratio MFU only when it is."""

import math
from dataclasses import dataclass
from typing import Literal

import torch

from drygpu.instruments import is_simulating
from drygpu.numbers import plain_numbers
from drygpu.units import si
from lib import datasheet, measure


@dataclass(frozen=True)
class Peak:
    """The best FLOP/s of a device, and where that figure came from."""

    flop_per_sec: float
    source: Literal["datasheet", "supplied", "measured"]

    @plain_numbers
    def describe(self, model_flop_per_sec: float) -> str:
        """The share of this peak that `model_flop_per_sec` is, in words that name the peak."""
        share = model_flop_per_sec / self.flop_per_sec
        peak = si(self.flop_per_sec, "FLOP/s")
        if self.source == "measured":
            return f"{share:.0%} of a measured ceiling of {peak} (not an MFU)"
        if share > 1:
            rate = si(model_flop_per_sec, "FLOP/s")
            return f"no MFU: {rate} is above the {self.source} peak of {peak}, so check that peak"
        return f"MFU {share:.0%} of the {self.source} peak of {peak}"


@plain_numbers
def find_peak(device: torch.device, dtype: torch.dtype, supplied: float | None = None) -> Peak:
    """The peak of `device` in `dtype`: the FLOP/s `supplied`, the datasheet's, or one measured."""
    if supplied is not None:
        if not 1e6 <= supplied < math.inf:
            raise ValueError(f"Give the peak in FLOP/s, such as 989.5e12, not {supplied}")
        return Peak(supplied, "supplied")
    # With TF32 switched on, float32 matmuls run on the tensor cores, far above the float32 peak.
    tf32 = dtype == torch.float32 and torch.backends.cuda.matmul.fp32_precision == "tf32"
    name = measure.device_name(device)
    try:
        return Peak(datasheet.peak_flop_per_sec(name, "tf32" if tf32 else dtype), "datasheet")
    except LookupError:
        if is_simulating() and device.type == "cuda":  # where nothing can be measured
            raise
        return Peak(measure.matmul_ceiling(device, dtype), "measured")
