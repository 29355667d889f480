"""Fine-tune a Llama with peft and bitsandbytes. It prints each peak beside `estimate`'s."""

import json
import sys

import bitsandbytes
import peft
import torch
import transformers

from lib.measure import simulated_card
from lib.predict.estimate import estimate
from lib.shape import Shape


def peak_and_estimate(folder, batch=4, checkpointed=False, **job):
    quantized = transformers.BitsAndBytesConfig(
        load_in_4bit=True, bnb_4bit_compute_dtype="bfloat16"
    )
    with simulated_card("A100-80GB") as card:
        model = transformers.AutoModelForCausalLM.from_pretrained(
            folder,
            dtype=torch.bfloat16,
            device_map="cuda",
            quantization_config=quantized if job.get("quantized") else None,
        ).train()
        if checkpointed:
            model.activation_checkpointing_enable()
        if rank := job.get("lora_rank"):
            layers = "all-linear" if job.get("lora_layers") else ["q_proj", "v_proj"]
            model = peft.get_peft_model(model, peft.LoraConfig(r=rank, target_modules=layers))
        make = bitsandbytes.optim.PagedAdamW8bit if job.get("optimizer") else torch.optim.AdamW
        optimizer = make([p for p in model.parameters() if p.requires_grad])
        tokens = torch.zeros(batch, 1024, dtype=torch.long, device="cuda")
        for _ in range(2):
            for _ in range(2):
                model(tokens, labels=tokens).loss.backward()
            optimizer.step(), optimizer.zero_grad()
    job |= dict(batch=batch, checkpointed=checkpointed, recipe="16-bit, no master weights")
    ours = estimate(Shape.from_config(folder), cards=1, context=1024, **job)
    return card.report().peak_bytes, sum(ours.ledger.values())


for job in json.loads(sys.argv[2]):
    print(json.dumps(peak_and_estimate(sys.argv[1], **job)))
