"""Distils a large language model into a small one with the same tokenizer (Hinton, Vinyals and Dean, 2015).

    python examples/finetune/distillation.py data.train=chats.jsonl

The teacher is in evaluation mode, so it is not trained or sent between workers, and the run stores it once.
"""

import sys

import torch
import transformers
from torch.nn import functional as F

import raytrain


class Distillation(raytrain.Task):
    unit = "tokens"

    def __init__(self, model, teacher, temperature=2.0, hard_weight=0.5):
        super().__init__(model)
        self.teacher = transformers.AutoModelForCausalLM.from_pretrained(teacher).eval()
        self.temperature = temperature
        self.hard_weight = hard_weight

    def loss(self, rows):
        targets = rows["labels"][:, 1:]
        answers = targets != -100  # the assistant's tokens
        student = self.model(rows["input_ids"], use_cache=False).logits[:, :-1][answers].float()
        with torch.no_grad():
            teacher = self.teacher(rows["input_ids"], use_cache=False).logits[:, :-1][answers].float()
        softened = [(logits / self.temperature).log_softmax(1) for logits in (student, teacher)]
        divergence = F.kl_div(*softened, log_target=True, reduction="sum")
        entropy = F.cross_entropy(student, targets[answers], reduction="sum")
        total = self.hard_weight * entropy + (1 - self.hard_weight) * self.temperature**2 * divergence
        return raytrain.Loss(total, answers.sum(), {"divergence": divergence, "cross_entropy": entropy})


if __name__ == "__main__":
    config = {
        "extends": "chat-lora",
        "run": {"dir": "runs/distillation"},
        "model": {"name": "distilbert/distilgpt2"},
        "task": {"kind": Distillation, "args": {"teacher": "openai-community/gpt2"}},
        "data": {"max_length": 256},
        "eval": {"at_start": True},
    }
    raytrain.train(config, *sys.argv[1:])
