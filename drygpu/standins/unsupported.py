"""Libraries that cannot run on the card, and the nearest thing that can.

Their kernels need a real GPU, and tell torch nothing of their results. Importing one is no reason
to refuse, since many scripts do so only if they can. So we wait until one of them fails.
"""

import re
import traceback
from types import FrameType

from drygpu import lines
from drygpu.engine.simulation import Simulation, replaces
from drygpu.trace import TraceError

_SERVING = "transformers' generate runs. With trl, leave out use_vllm."
_ATTENTION = "F.scaled_dot_product_attention runs, and so does flash_attn_func."
_OWN_KERNELS = "The same work runs as torch's own operators, or as a Triton kernel."
_MAMBA = "transformers' Mamba runs without it, but keeps more activations."
_FUSED = "torch.autocast, nn.RMSNorm, nn.LayerNorm and torch.optim.AdamW(fused=True) run."
_LIBRARIES = {  # by the name under which each is imported
    "deepspeed": (
        "DeepSpeed",
        "fully_shard (FSDP2) runs with --cards, and shards as ZeRO-3 does. With "
        "reshard_after_forward=False it is near to ZeRO-2, and CPUOffloadPolicy offloads.",
    ),
    "vllm": ("vLLM", _SERVING),
    "sglang": ("SGLang", _SERVING),
    "tensorrt": ("TensorRT", "The torch model runs, under torch.inference_mode."),
    "apex": ("Apex", _FUSED),
    "transformer_engine": ("Transformer Engine", f"In bfloat16, {_FUSED}"),
    "xformers": ("xFormers", _ATTENTION),
    "flashinfer": ("FlashInfer", _ATTENTION),
    "flash_attn_interface": ("FlashAttention-3", _ATTENTION),
    "flash_attn": ("a part of flash-attn", "flash_attn_func runs, in its packed and varlen forms."),
    "mamba_ssm": ("mamba-ssm", _MAMBA),
    "causal_conv1d": ("causal-conv1d", _MAMBA),
    "unsloth": ("Unsloth", "peft's LoRA runs, with bitsandbytes' 4-bit weights and with Liger."),
    "cupy": ("CuPy", _OWN_KERNELS),
    "pycuda": ("PyCUDA", _OWN_KERNELS),
}
# What torch, NVIDIA's libraries and the dynamic loader say on a machine with no GPU.
_NO_CUDA = re.compile(
    r"CUDA_HOME|\bnvcc\b|libcu\w+\.so|libnv[\w-]+\.so|NVIDIA driver|CUDA driver|NVML Shared Library"
    r"|not compiled with CUDA|not linked with support for cuda|No CUDA GPUs|no CUDA-capable device"
    r"|without ATen_cuda|Cannot access accelerator device|from the 'CUDA' backend"
)
_ASKS_TO_INSTALL = re.compile("install|not available|no package metadata")
_NOT_YOUR_FAULT = "That needs a real GPU, so nothing is wrong with your installation."


def refusal_of(simulation: Simulation, library: str) -> TraceError:
    name, nearest = _LIBRARIES[library]
    return simulation.refusal(f"uses {name}, which is not simulated", nearest)


def refusal_behind(error: BaseException) -> TraceError | None:
    """What to say in place of `error`, if that came from the lack of a real GPU."""
    if isinstance(error, TraceError) or not isinstance(error, Exception):
        return None
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    if library := _library_behind(error, frames):
        name, nearest = _LIBRARIES[library]
        place = lines.explain_error(error, f"uses {name}, which is not simulated")
        return TraceError(f"{place}\n{nearest}")
    if _NO_CUDA.search(str(error)):
        place = lines.explain_error(error, "calls CUDA itself, which is not simulated")
        return TraceError(f"{place}\n{_NOT_YOUR_FAULT} {_OWN_KERNELS}")
    return None


def _library_behind(error: Exception, frames: list[FrameType]) -> str | None:
    """The unsupported library that raised `error`, or whose absence did."""
    installed = [frame for frame in frames if not lines.is_the_users(frame.f_code.co_filename)]
    names = [str(frame.f_globals.get("__name__")).partition(".")[0] for frame in installed]
    if isinstance(error, ImportError):
        names.append(str(error.name).partition(".")[0])
    # The user's own message may have any word in it, so only a library's is searched for a name.
    text = str(error).lower()
    if frames and frames[-1] in installed and _ASKS_TO_INSTALL.search(text):
        names += re.findall(r"\w+", re.sub(r"transformer[ -]engine", "transformer_engine", text))
    return next((name for name in names if name in _LIBRARIES), None)


@replaces("torch.utils.cpp_extension", "_jit_compile")
def _build(simulation: Simulation, *_: object, **__: object) -> None:
    what = "builds a C++ or CUDA extension, which is not simulated"
    raise simulation.refusal(what, _OWN_KERNELS)
