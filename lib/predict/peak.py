"""The activations and temporaries of a Transformer's step, at its worst moment, by formula.

The letters are those of `napkin`, and H is the number of heads. A `precision` is "float32",
"16-bit" or "autocast". A Shape with a `model_type` stands for transformers' model and loss, which
keep more than `lib`'s.
"""

from dataclasses import replace

from lib._config import FAMILIES
from lib._numbers import plain_numbers
from lib.kinds import ACTIVATIONS, TEMPORARIES
from lib.predict.napkin import activation_elements_per_token, block_matrices
from lib.shape import Shape


@plain_numbers
def activation_bytes(shape: Shape, B: int, T: int, precision: str, stores_scores: bool) -> int:
    """What a model of this `shape` keeps for backward, for `B` tokens in sequences of `T`.

    `precision` sets the bytes of each number. Attention that `stores_scores` does so in float32.
    """
    L, D, V, H = shape.layers, shape.width, shape.vocab, shape.heads
    elements = B * (activation_elements_per_token(shape) - V)
    others = B * V * _bytes_of_a_logit(shape, precision)[0]
    if shape.model_type:
        others += B * _more_in_transformers(shape, T, precision, stores_scores)
    if precision == "autocast":
        in_float32 = B * (2 * L + 1) * D  # the norms' inputs, which therefore count twice
        copies = B * 3 * L * D  # of inputs that feed several matmuls
        elements += in_float32 + copies + L * block_matrices(shape) + V * D  # and of the weights
    if stores_scores:
        # The keys and values are repeated for every head, and they and the queries become float32.
        Q, G = H * shape.head_size, shape.kv_heads * shape.head_size
        elements -= L * B * (Q + 2 * G)
        others += 4 * L * B * (H * T + 3 * Q)
    return elements * _itemsize(precision) + others


@plain_numbers
def worst_moment(
    shape: Shape, B: int, T: int, precision: str, stores_scores: bool, checkpointed: bool
) -> dict[str, int]:
    """The bytes of activations and temporaries when their sum is highest.

    `shape`, `B`, `T`, `precision` and `stores_scores` are as for `activation_bytes`. If
    `checkpointed`, each block keeps only its input, and one block at a time is recomputed.
    """
    L, D, V, size = shape.layers, shape.width, shape.vocab, _itemsize(precision)
    weight_size = 2 if precision == "16-bit" else 4  # also that of the blocks' inputs
    two, one = (
        activation_bytes(replace(shape, layers=n), B, T, precision, stores_scores) for n in (2, 1)
    )
    block = two - one
    head = one - block  # with the last norm and the loss
    blocks = L * (B * D * weight_size if checkpointed else block)
    logits, table = B * V * size, V * D * weight_size
    kept_by_loss, loss_gradients = (B * V * each for each in _bytes_of_a_logit(shape, precision))
    returned = logits if shape.model_type else 0  # transformers' output outlives the loss
    # A gradient is made in full before it is added to the accumulated one.
    head_gradient = table + (V * D * size if precision == "autocast" else 0)
    in_block = B * (2 * shape.mlp * size + D * weight_size) + D * shape.mlp * weight_size
    if stores_scores:
        freed = B * (4 * shape.mlp + 2 * D) * size  # the MLP has gone backward by then
        # Two gradients of the scores, and a product that CUDA's softmax makes between them.
        in_block = max(in_block, 3 * 4 * B * shape.heads * T - freed)
    in_block += table if shape.tied else 0  # the head's gradient waits for the embedding's
    moments = [
        (blocks + head, loss_gradients),  # the loss
        (blocks + head - kept_by_loss + returned, logits + head_gradient),  # the output head
        (blocks + (block if checkpointed else 0) + returned, in_block),  # the last block
        (returned, (3 if shape.tied else 1) * table + B * D * weight_size),  # the embedding
    ]
    return dict(zip((ACTIVATIONS, TEMPORARIES), max(moments, key=sum), strict=True))


def _bytes_of_a_logit(shape: Shape, precision: str) -> tuple[int, int]:
    """Those kept for backward, and those of the gradients of the softmax and of the logits."""
    size = _itemsize(precision)
    if shape.model_type is None:
        return 2 + 4 if precision == "autocast" else size, 2 * size
    # transformers returns the logits, and takes their softmax in float32.
    return size * (1 + FAMILIES[shape.model_type].soft_caps) + 4, 2 * 4


def _more_in_transformers(shape: Shape, T: int, precision: str, stores_scores: bool) -> int:
    """The bytes for each token that its model keeps, and `lib`'s does not."""
    family, L, D = FAMILIES[str(shape.model_type)], shape.layers, shape.width
    Q, G = shape.heads * shape.head_size, shape.kv_heads * shape.head_size
    size, stream_size = _itemsize(precision), 2 if precision == "16-bit" else 4
    # Each norm is written out, so it keeps its input in float32, and the normalised copy of that.
    norm = 4 + (4 if family.float32_norms else stream_size)
    in_block = norm * ((Q + G) * family.head_norms + 2 * D * family.output_norms)
    if precision == "autocast":  # the KV cache is then a second copy
        in_block += 4 * 2 * G
    if family.soft_caps:  # the tanh of the scores, and any 16-bit copy of their softmax
        in_block += 4 * shape.heads * T
    if not stores_scores and (shape.sliding_window or T + 1) <= T:  # a mask, and repeated K and V
        in_block += size * (T + 2 * (Q - G))
    return L * in_block + (2 * L + 1) * D * (norm - stream_size)


def _itemsize(precision: str) -> int:
    return 4 if precision == "float32" else 2
