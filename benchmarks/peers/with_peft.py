"""LoRA on chats in a plain loop over PEFT: with_peft.py MODEL ROWS.jsonl. It prints its second epoch's speed as JSON.

It takes one chat at a time, so it has no padding, and asks only for the logits that the loss needs. The chats have one
answer each. Under torchrun, the ranks share each batch.
"""

import json
import os
import sys
import time

import peft
import torch
import torch.distributed as dist
import transformers
from torch.nn import functional as F

BATCH_SIZE = 16
WINDOW = 1024


def encode(tokenizer, messages):
    """Returns a chat's ids up to its end token, and where its answer begins."""
    prompt = tokenizer.apply_chat_template(messages[:-1], add_generation_prompt=True)["input_ids"]
    return torch.tensor(tokenizer.apply_chat_template(messages)["input_ids"][:-1][:WINDOW]), len(prompt)


def main():
    name, file = sys.argv[1:]
    rank, ranks = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
    if ranks > 1:
        dist.init_process_group("gloo")
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    with open(file) as lines:
        chats = [encode(tokenizer, json.loads(line)["messages"]) for line in lines]
    chats = [(ids, start) for ids, start in chats if start < len(ids)]
    torch.manual_seed(0)
    base = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.bfloat16)
    model = peft.get_peft_model(base, peft.LoraConfig(r=16, lora_alpha=32, target_modules="all-linear")).train()
    adapters = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimizer = torch.optim.AdamW(adapters, 2e-4, weight_decay=0, fused=True)
    for first in [*range(0, len(chats), BATCH_SIZE)] * 2:
        if first == 0:
            began = time.perf_counter()
        batch = sorted(chats[first : first + BATCH_SIZE], key=lambda chat: len(chat[0]))
        count = sum(len(ids) - start for ids, start in batch)
        for ids, start in batch[rank::ranks]:
            with torch.autocast("cpu", torch.bfloat16):
                logits = model(ids[None, :-1], logits_to_keep=len(ids) - start, use_cache=False).logits[0]
            (F.cross_entropy(logits.float(), ids[start:], reduction="sum") / count).backward()
        if ranks > 1:
            for work in [dist.all_reduce(adapter.grad, async_op=True) for adapter in adapters]:
                work.wait()
        torch.nn.utils.clip_grad_norm_(adapters, 1)
        optimizer.step()
        optimizer.zero_grad()
    if rank == 0:
        tokens = sum(len(ids) - start for ids, start in chats)
        print(json.dumps({"tokens": tokens, "seconds": time.perf_counter() - began}))


if __name__ == "__main__":
    main()
