"""gangflow run --nodes 2 --retries 1 examples/scripts/finetune_gpt2.py

Fine-tunes the last block of distilgpt2 with Hugging Face's Trainer. Kill a rank, and it goes on from its checkpoint.
"""

import argparse
import gc
import hashlib
import os
from pathlib import Path

import torch.distributed.nn  # if imported later, it keeps the group alive, whose threads can abort the exit
from transformers import AutoModelForCausalLM, AutoTokenizer, Trainer, TrainingArguments

parser = argparse.ArgumentParser()
parser.add_argument("--model", default="distilbert/distilgpt2")
parser.add_argument("--steps", type=int, default=12)
options = parser.parse_args()

tokenizer, model = AutoTokenizer.from_pretrained(options.model), AutoModelForCausalLM.from_pretrained(options.model)
model.requires_grad_(False)
block = model.transformer.h[-1].requires_grad_(True)
sentences = (f"A gang of {count} ranks has one leader and {count - 1} others." for count in range(2, 50))
rows = [{"input_ids": ids, "labels": ids} for ids in tokenizer(list(sentences)).input_ids]

folder = Path(os.environ["GANGFLOW_CHECKPOINT_DIR"])
arguments = TrainingArguments(
    str(folder),
    max_steps=options.steps,
    per_device_train_batch_size=2,
    learning_rate=1e-3,
    save_steps=options.steps // 2,
    save_total_limit=2,
    logging_steps=1,
    disable_tqdm=True,
    use_cpu=True,
    ddp_backend="gloo",
)

# Trainer writes this file last, so a folder without it is from a save that was cut short.
whole = [state.parent for state in folder.glob("checkpoint-*/trainer_state.json")]
latest = max(whole, key=lambda path: int(path.name.partition("-")[2]), default=None)
print(f"Going on from {latest.name}" if latest else "Starting afresh")
trainer = Trainer(model, arguments, train_dataset=rows)
trainer.train(resume_from_checkpoint=latest and str(latest))

losses = [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]
assert len(losses) == options.steps and losses[-1] < losses[0] / 2, losses
digest = hashlib.sha256(b"".join(weights.detach().numpy().tobytes() for weights in block.parameters())).hexdigest()
print(f"The loss fell from {losses[0]:.2f} to {losses[-1]:.2f}, and this rank has the weights {digest[:12]}")

del trainer  # it holds the group too, in a cycle
gc.collect()
if torch.distributed.is_initialized():
    torch.distributed.destroy_process_group()
