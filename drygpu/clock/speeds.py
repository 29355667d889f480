"""The clock's constants that hold for every GPU. Each GPU's own speeds are in `drygpu/cards.py`.

Both come from measurements of single kernels. The sources are public tables, of which we take the
median over large kernels:

A  NVIDIA's aiconfigurator-core 0.12.0: matmuls of over 1e13 FLOPs, matrix-vector products,
   attention, and NCCL's collectives.
N  sitar-lab/NeuSight at 6945927: float32 matmuls, elementwise operators, softmax and layer norm.
V  microsoft/vidur at 7d475133: 16-bit elementwise operators and norms.
F  Dao-AILab/flash-attention at 0251105a: the charts of attention's forward and backward passes.
M  stas00/ml-engineering at 744d01e1: the best matmul of each card, and NCCL between machines.

docs/clock.md lists the constants that have no such source, and says how each was chosen.
"""

# The host, in seconds. An operator's dispatch takes about 7 µs (pytorch issue 41383), and a launch
# 3 µs. A compiled kernel's call takes 8 µs in all (meta-pytorch/tritonbench, pull request 1017).
OPERATOR_SECONDS = 7e-6
LAUNCH_SECONDS = 3e-6
VIEW_SECONDS = 2e-6
COMPILED_SECONDS = 5e-6
QUEUE_LENGTH = 1024  # launches. With so many waiting, the host waits too

KERNEL_SECONDS = 2e-6  # that even the smallest takes. V
MATMUL_SECONDS = 3e-6  # the same for a matmul. A
# For each kind of kernel that is no matmul: its share of an elementwise kernel's bandwidth (N), and
# the most elements that one multiprocessor handles in a cycle (V), which matters in 16 bits.
MEMORY_KERNELS = {
    "elementwise": (1.0, 8.0),
    "compiled": (1.0, 8.0),
    "activation": (1.0, 2.2),  # such as GELU, which has an exponential
    "strided": (1.0, 1.2),  # it works out each element's address, and loads them one at a time
    "reduction": (0.8, 4.0),
    "softmax": (0.8, 1.7),
    "norm": (0.69, 1.7),
}
# The FLOPs of one multiprocessor in a cycle, in kernels that do not reach the tensor cores' rate.
UNALIGNED_FLOPS = 750
DEPTHWISE_FLOPS = 15
CONVOLUTION_SHARE = 0.85  # of a matmul's rate

# Attention (F). Each sequence costs as much as if it had so many more keys.
EXTRA_KEYS = 170
EXTRA_KEYS_IF_CAUSAL = 512
NARROW_HEADS = {"flash": 0.87, "efficient": 0.87, "cudnn": 0.69}  # of the rate, up to a size of 64
EFFICIENT_SHARE = 0.46  # of flash attention's rate

PINNED_SHARE = 0.78  # of PCIe's rate
PAGEABLE_SHARE = 0.39
COPY_SECONDS = 8e-6  # that any copy takes

# The share of each link's rate that NCCL reaches.
NVLINK_SHARE = 0.73  # A
PCIE_RING_SHARE = 0.37  # A
NETWORK_SHARE = 0.9  # M
HOP_SECONDS = 2e-6  # per rank of a ring. A
NETWORK_HOP_SECONDS = 4e-6  # the same between nodes. V
