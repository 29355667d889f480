"""The kinds of tensor that take memory in training. These are the keys of every ledger."""

PARAMETERS = "parameters"
GRADIENTS = "gradients"
OPTIMIZER_STATE = "optimizer state"
ACTIVATIONS = "activations"  # kept by the forward pass, for the backward pass
TEMPORARIES = "temporaries"  # alive only within a pass or an update

KINDS = (PARAMETERS, GRADIENTS, OPTIMIZER_STATE, ACTIVATIONS, TEMPORARIES)

# A ledger has these only if the job does.
BUCKETS = "gradient buckets"  # the copies that DDP or FSDP2 sends
GATHERED = "gathered weights"  # whole weights, which FSDP2 holds while a block runs
KV_CACHE = "KV cache"
