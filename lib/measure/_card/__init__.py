"""The simulated card, on which `simulated_card` and `account` run real PyTorch code.

A tensor on the card is an ordinary CPU tensor whose storage has a size but no memory. Its device
has the index 1, which torch's C++ code passes on to whatever it makes from it.

simulation    The state of one card, and what entering and leaving it does.
two_steps     The training loop of `account`.

What happens to a call, from the top down:
replacements  Swaps functions for stand-ins, in the simulating thread alone.
cuda_api      The stand-ins for torch.cuda.
functions     Turns "cuda" into the card's device, and back.
autocast      CUDA's rules for mixed precision.
kernels       The kernels that CUDA would choose.
compiler      torch.compile: Inductor's buffers, with kernels that do nothing.
ranks         Rank 0 of several cards: process groups and collectives.
operators     Runs an operator with no values, and `shapes` says what it returns.
host          Runs the host's operators for real, unless they would fill its memory.
tensors       Makes and recognises tensors with no values.
values        The few values that are known, and `placeholder` for the rest.

What is noted:
recorder      Allocations, operators, phases and steps, and the Report.
modules       The module that is running, and `lines` the reader's line.
caches        Which tensors are a KV cache.
scratch       What real kernels allocate for themselves, and `bytes_moved` what they read and write.
memory        The caching allocator, with its statistics, and `snapshot` its history.
repeats       Skips a call of the model that only repeats the last ones.

What is protected:
originals     The reader's own modules, parameters and optimizers, and `settings` torch's.
saving        Skips a save of the card's tensors, and `files` guards the reader's files.
errors        Short messages for a step that `account` cannot run.
"""
