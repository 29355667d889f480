"""Two ways for our own code to step outside the simulation. Each is used as `with name():`.

Two of torch's modes make the simulated GPU. The function mode disguises its tensors as CUDA's, and
the dispatch mode runs and records their operators. Our own bookkeeping must not pass through them.
"""

import torch

# Without the function mode, a tensor shows the device that it really has, and reading an attribute
# such as its shape is several times faster. A tensor subclass's own overrides are off too.
undisguised = torch._C.DisableTorchFunction

# Without the dispatch mode, an operator runs its real kernel, and is not recorded. That is how we
# compute on real tensors, and on meta ones, in the middle of a simulated operator.
unsimulated = torch._C._DisableTorchDispatch
