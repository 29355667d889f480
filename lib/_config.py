"""Read a model's sizes from a Hugging Face config.json."""

import json
from pathlib import Path
from typing import Any, NamedTuple

from lib._warnings import warn_every_time


class Family(NamedTuple):
    """How transformers builds one `model_type`, apart from its sizes."""

    tied: bool = False  # unless the config says otherwise
    also_needs: tuple[str, ...] = ()  # sizes that do not follow from the others if left out
    head_norms: bool = False  # on the queries and keys
    output_norms: bool = False  # after attention and after the MLP
    float32_norms: bool = False  # which multiply by their weight before they round to 16 bits
    soft_caps: bool = False  # a tanh on the logits and the scores, so attention is written out


_KV, _BOTH = ("num_key_value_heads",), ("num_key_value_heads", "head_dim")
FAMILIES = {
    "llama": Family(),
    "mistral": Family(False, _KV),
    "qwen2": Family(False, _KV),
    "qwen3": Family(False, _BOTH, head_norms=True),
    "gemma": Family(True, _BOTH, float32_norms=True),
    "gemma2": Family(True, _BOTH, output_norms=True, float32_norms=True, soft_caps=True),
    "gemma3_text": Family(True, _BOTH, head_norms=True, output_norms=True, float32_norms=True),
    "phi3": Family(),
}
_SIZES = {  # their name for each of ours
    "layers": "num_hidden_layers",
    "width": "hidden_size",
    "heads": "num_attention_heads",
    "mlp": "intermediate_size",
    "vocab": "vocab_size",
}
_MOST_BYTES = 10**7


def sizes_in_config(path: Path) -> dict[str, Any]:
    """The arguments for a Shape. It raises ValueError for a file that describes anything else."""
    if path.stat().st_size > _MOST_BYTES:
        raise ValueError("it is over 10 MB, so it is not a config.json")
    config = json.loads(path.read_bytes())
    model_type = config.get("model_type") if isinstance(config, dict) else None
    if not isinstance(model_type, str) or model_type not in FAMILIES:
        raise ValueError(
            f"its model_type is {model_type!r}, and a Shape describes only {', '.join(FAMILIES)}. "
            "For any other model, use lib.measure.account"
        )
    family = FAMILIES[model_type]
    if missing := [key for key in (*_SIZES.values(), *family.also_needs) if key not in config]:
        raise ValueError(f"it does not give {', '.join(missing)}")
    if config.get("quantization_config"):
        message = f"{path} is quantized. A Shape has only its sizes, so it counts unquantized bytes"
        warn_every_time(message + ": the quantization_config is not used", stacklevel=3)
    slides = config.get("use_sliding_window", not model_type.startswith("qwen"))
    return {ours: config[theirs] for ours, theirs in _SIZES.items()} | {
        "kv_heads": config.get("num_key_value_heads") or config["num_attention_heads"],
        "head_size": config.get("head_dim"),
        "tied": config.get("tie_word_embeddings", family.tied),
        "model_type": model_type,
        "sliding_window": config.get("sliding_window") if slides else None,
    }
