"""Ways for our own code to step outside the simulation. The first two are context managers.

Two of torch's modes make the simulated GPU. The function mode disguises its tensors as CUDA's, and
the dispatch mode runs and records their operators. Our own bookkeeping must not pass through them.
"""

import time
from functools import partial

import torch

# Without the function mode, a tensor shows the device that it really has, and reading an attribute
# such as its shape is several times faster. A tensor subclass's own overrides are off too.
undisguised = torch._C.DisableTorchFunction

# Without the dispatch mode, an operator runs its real kernel, and is not recorded. That is how we
# compute on real tensors, and on meta ones, in the middle of a simulated operator.
unsimulated = torch._C._DisableTorchDispatch

# The real `time.perf_counter`, where the user's code gets the simulated clock. The wrapper hides it
# from our patches. `time.monotonic` stays real too, but on Windows it may tick only every 16 ms.
real_seconds = partial(time.perf_counter)
