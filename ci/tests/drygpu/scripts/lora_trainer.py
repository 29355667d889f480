"""Fine-tune with transformers' Trainer and peft. Arguments: the model's folder, and for output."""

import sys

import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, Trainer, TrainingArguments

folder, output, accumulate = sys.argv[1], sys.argv[2], int(sys.argv[3])
model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.bfloat16)
model = get_peft_model(model, LoraConfig(r=16, target_modules=["q_proj", "v_proj"]))
rows = torch.randint(5, model.config.vocab_size, (64 * accumulate, 1024))
data = [dict(input_ids=x, labels=x, attention_mask=torch.ones_like(x)) for x in rows]
arguments = TrainingArguments(
    output,
    per_device_train_batch_size=2,
    gradient_accumulation_steps=accumulate,
    gradient_checkpointing=True,
    bf16=True,
    logging_steps=1,
    save_steps=2,
    save_total_limit=1,
    report_to=[],
)
trainer = Trainer(model, arguments, train_dataset=data)
trainer.train()
trainer.save_model()
