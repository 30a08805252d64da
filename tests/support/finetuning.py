"""Tiny text models of several families, and small files of chats, preferences and texts."""

import csv
import json
import random
from pathlib import Path

import numpy as np
import tokenizers
import torch

import raytrain
from raytrain.data.prepared.dataset import Dataset
from raytrain.storage.location import Location

CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
ANIMALS = {"cat": "purrs", "dog": "barks", "owl": "hoots", "cow": "moos softly"}
PLACES = ["here", "in the barn", "far away on the hill", "at night"]
SPECIAL = ["<pad>", "<s>", "</s>", "<|im_start|>", "<|im_end|>"]
_DECODER = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 2, "num_attention_heads": 2}
_GROUPED = {**_DECODER, "num_key_value_heads": 1, "head_dim": 8, "max_position_embeddings": 128}
FAMILIES = {
    "llama": {**_GROUPED, "tie_word_embeddings": True, "attention_dropout": 0.1},
    "qwen3": _GROUPED,
    "gemma3_text": {**_GROUPED, "sliding_window": 6, "final_logit_softcapping": 2.0}
    | {"layer_types": ["sliding_attention", "full_attention"]},
    "gpt2": {"n_embd": 16, "n_layer": 2, "n_head": 2, "n_positions": 128},
    "mixtral": {**_GROUPED, "num_local_experts": 3, "output_router_logits": True},
    "mamba": {"hidden_size": 16, "state_size": 4, "num_hidden_layers": 1},
    "bert": {**_DECODER, "max_position_embeddings": 64},
    "t5": {"d_model": 16, "d_ff": 24, "d_kv": 8, "num_layers": 1, "num_heads": 2, "decoder_start_token_id": 0},
}
HERE = {
    "run.dir": "run",
    "model.name": "tiny",
    "optimizer.lr": 0.02,
    "train": {"steps": 6, "batch_size": 8, "micro_batch_size": 3},
    "log.every_steps": 1,
    "cluster": {"launcher": "local", "gpus_per_worker": 0},
    "tracking.uri": "none",
}
CHAT = {"extends": "chat-lora", **HERE, "data": {"train": "chats.jsonl", "valid": "chats-valid.jsonl"}}
CHAT |= {"task.sample_tokens": 4, "model.lora.rank": 2}
DPO = {**CHAT, "extends": "dpo-lora", "data": {"train": "pairs.jsonl", "valid": "pairs-valid.jsonl"}}
TEXTS = {"extends": "text-classifier", **HERE, "data": {"train": "texts.csv", "valid": "texts-valid.csv"}}
PAIRS = {"task.kind": "regression", "data.text_column": ["text", "other"]}
ON_USERS_FILES = {
    "chat-lora": ("llama", CHAT["data"]),
    "dpo-lora": ("llama", DPO["data"]),
    "text-classifier": ("bert", TEXTS["data"]),
    "sick-lstm": (None, TEXTS["data"]),
}
"""The shipped configs that have no data of their own, each with a family and files to stand in."""
SEQ2SEQ = {"task.kind": "seq2seq"}


def files_for(name):
    """What a shipped config needs from its user to run on a cluster."""
    if name == "mnist-gan-encoder":
        return {"init.source": "s3://bucket/mnist-dcgan"}
    return {"data.train": "s3://bucket/rows.jsonl"} if name in ON_USERS_FILES else {}


def dialogue(*texts):
    return [{"role": ("user", "assistant")[index % 2], "content": text} for index, text in enumerate(texts)]


def write_rows(name, rows):
    Path(name).write_text("".join(json.dumps(row) + "\n" for row in rows))
    return name


def write_files():
    generator = random.Random(0)
    for suffix, count in (("", 45), ("-valid", 10)):
        chats = []
        pairs = []
        texts = [["id", "text", "other", "label", "score", "target"]]
        for number in range(count):
            animal, other = generator.choices(list(ANIMALS), k=2)
            text = f"the {animal} is {generator.choice(PLACES)}"
            turns = [text, f"it {ANIMALS[animal]}", f"and the {other}?", ANIMALS[other]]
            chats.append({"messages": dialogue(*turns[: generator.choice([2, 4])])})
            pairs.append({"prompt": text, "chosen": turns[1], "rejected": f"no, it is {generator.choice(PLACES)}"})
            texts.append([number, text, f"a {other}", animal, len(text) / 10 + (other == "cow"), ANIMALS[animal]])
        write_rows(f"chats{suffix}.jsonl", chats)
        write_rows(f"pairs{suffix}.jsonl", pairs)
        with open(f"texts{suffix}.csv", "w", newline="") as file:
            csv.writer(file).writerows(texts)


def write_tokenizer(folder="tiny", template=CHATML, single="<s> $A", **config):
    """Like Llama's, it puts a start token before a text, and pads with its end token."""
    made = tokenizers.Tokenizer(tokenizers.models.BPE())
    made.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    made.decoder = tokenizers.decoders.ByteLevel()
    options = {"special_tokens": SPECIAL, "initial_alphabet": made.pre_tokenizer.alphabet(), "show_progress": False}
    words = " ".join([*ANIMALS, *ANIMALS.values(), *PLACES, "it is the"])
    made.train_from_iterator([words, "user", "assistant"], tokenizers.trainers.BpeTrainer(vocab_size=330, **options))
    made.post_processor = tokenizers.processors.TemplateProcessing(
        single=single, pair=f"{single} $B:1 </s>:1", special_tokens=[("<s>", 1), ("</s>", 2)]
    )
    Path(folder).mkdir(exist_ok=True)
    made.save(f"{folder}/tokenizer.json")
    config = {"bos_token": "<s>", "eos_token": "</s>", "pad_token": "</s>", "chat_template": template, **config}
    Path(folder, "tokenizer_config.json").write_text(json.dumps({"tokenizer_class": "TokenizersBackend", **config}))
    return made.get_vocab_size()


def write_model(family="llama", folder="tiny", dtype=torch.float32, template=CHATML, **changes):
    import transformers

    auto_class = {"bert": transformers.AutoModelForMaskedLM, "t5": transformers.AutoModelForSeq2SeqLM}.get(family)
    if auto_class:
        names = ["input_ids", "attention_mask", *["token_type_ids"] * (family == "bert")]
        size = write_tokenizer(folder, None, "$A </s>", pad_token="<pad>", model_input_names=names)
    else:
        size = write_tokenizer(folder, template)
    tokens = {"vocab_size": size, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
    config = transformers.CONFIG_MAPPING[family](**tokens | FAMILIES[family] | changes)
    torch.manual_seed(0)
    model = (auto_class or transformers.AutoModelForCausalLM).from_config(config)
    with torch.no_grad():  # Near their first weights, layers do too little for a mistake in them to show.
        for parameter in model.parameters():
            parameter += 0.1 * torch.randn_like(parameter)
    model.to(dtype).save_pretrained(folder)
    return model.eval()


def prepared(config, *overrides, split="train"):
    """Returns what `prepare` reports, the schema, and the rows of a split."""
    summary = raytrain.prepare(config, *overrides)
    dataset = Dataset.open(Location.of(summary["dir"]))
    rows = dataset.splits[split]
    return summary, dataset.schema, rows.take(np.arange(len(rows)))


def chatml_labels(tokenizer, messages):
    """The ids that transformers gives a chat, and as labels those from each assistant's header to its end token."""
    ids = tokenizer.apply_chat_template(messages)["input_ids"]
    header = tokenizer.encode("<|im_start|>assistant\n", add_special_tokens=False)
    labels = [-100] * len(ids)
    for start in range(len(header), len(ids)):
        if ids[start - len(header) : start] == header:
            stop = ids.index(SPECIAL.index("<|im_end|>"), start) + 1
            labels[start:stop] = ids[start:stop]
    return torch.tensor([ids]), torch.tensor([labels])


def answer_loss(model, tokenizer, messages):
    """The summed loss of a chat's answers by transformers alone, and the number of their tokens."""
    ids, labels = chatml_labels(tokenizer, messages)
    logits = model(ids, use_cache=False).logits[0, :-1].float()
    return torch.nn.functional.cross_entropy(logits, labels[0, 1:], reduction="sum"), int((labels != -100).sum())


@torch.no_grad()
def chat_loss(model, folder="tiny", file="chats-valid.jsonl"):
    import transformers

    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    chats = [json.loads(line)["messages"] for line in Path(file).read_text().splitlines()]
    totals, counts = zip(*(answer_loss(model.eval(), tokenizer, messages) for messages in chats), strict=True)
    return sum(totals).item() / sum(counts)
