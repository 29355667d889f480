"""Operators that make, fill or relabel a tensor, and compute nothing from its values."""

from typing import Any

import torch
from torch import Tensor

from drygpu.rules.rule import entry, ignores_its_first_input, moves_nothing


def _like_the_first(_: object, first: Tensor, *__: Any, **___: Any) -> Tensor:
    return torch.empty_like(first)


entry(
    "empty empty_like empty_strided empty_permuted new_empty new_empty_strided",
    traffic=moves_nothing,
    leaves_unset=True,
)
entry(
    "zeros_like ones_like full_like rand_like randn_like new_zeros new_ones new_full",
    traffic=ignores_its_first_input,
    ignores_values=True,
)
entry("randint_like", ignores_values=True)
entry("fill_ zero_ normal_ uniform_ bernoulli_ _foreach_zero_", traffic=ignores_its_first_input)
entry("_sample_dirichlet _dirichlet_grad _standard_gamma_grad binomial", meta=_like_the_first)
entry("_standard_gamma", meta=_like_the_first)  # which torch 2.11 lacks
entry("set_ resize_", traffic=moves_nothing)
entry(
    """_unsafe_view unsafe_split unsafe_split_with_sizes
    is_set_to is_same_size _has_compatible_shallow_copy_type _has_same_storage_numel""",
    traffic=moves_nothing,
    only_metadata=True,
)
