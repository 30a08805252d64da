"""LoRA on chats with TRL's SFTTrainer: with_trl.py MODEL ROWS.jsonl SETTINGS. It prints its last epoch's speed as JSON.

SETTINGS is JSON, with whatever differs from SFTConfig's defaults.
"""

import json
import sys
import tempfile
import time

import datasets
import peft
import torch
import transformers
import trl


class Meter(transformers.TrainerCallback):
    """Times each epoch."""

    def on_epoch_begin(self, *_, **__):
        self.start = time.perf_counter()

    def on_epoch_end(self, *_, **__):
        self.seconds = time.perf_counter() - self.start


def sft_trainer(model, rows, folder, **settings):
    """Trains what `chat-lora` does: adapters of rank 16 on all linear layers, on the assistant's turns."""
    common = {"use_cpu": True, "assistant_only_loss": True, "learning_rate": 2e-4, "num_train_epochs": 1}
    quiet = {"report_to": "none", "save_strategy": "no", "disable_tqdm": True}
    return trl.SFTTrainer(
        model,
        trl.SFTConfig(folder, **common | quiet | settings),
        train_dataset=datasets.Dataset.from_list(rows),
        peft_config=peft.LoraConfig(r=16, lora_alpha=32, target_modules="all-linear", task_type="CAUSAL_LM"),
    )


def main():
    model, file, settings = sys.argv[1:]
    with open(file) as lines, tempfile.TemporaryDirectory() as folder:
        trainer = sft_trainer(model, list(map(json.loads, lines)), folder, **json.loads(settings))
        meter = Meter()
        trainer.add_callback(meter)
        trainer.train()
    tokens = sum(label != -100 for row in trainer.train_dataset for label in row["labels"])
    if trainer.is_world_process_zero():
        print(json.dumps({"tokens": tokens, "seconds": meter.seconds, "threads": torch.get_num_threads()}))


if __name__ == "__main__":
    main()
