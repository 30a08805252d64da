"""Tiny Hugging Face models, saved as the hub has them."""

import json
from pathlib import Path

import tokenizers
import torch


def write_tokenizer(folder, text, spaces="byte_level"):
    """Like GPT-2's it adds no end token. With `metaspace` it puts a space before a text, as Llama's does."""
    made = tokenizers.Tokenizer(tokenizers.models.BPE())
    level = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    made.pre_tokenizer = (
        level if spaces == "byte_level" else tokenizers.pre_tokenizers.Metaspace(prepend_scheme="first")
    )
    made.decoder = tokenizers.decoders.ByteLevel() if spaces == "byte_level" else tokenizers.decoders.Metaspace()
    options = {
        "special_tokens": ["<|endoftext|>"],
        "initial_alphabet": [*level.alphabet(), "\n"],
        "show_progress": False,
    }
    made.train_from_iterator([text], tokenizers.trainers.BpeTrainer(vocab_size=300, **options))
    Path(folder).mkdir(exist_ok=True)
    made.save(f"{folder}/tokenizer.json")
    return made


def write_language_model(folder="tiny-gpt"):
    import transformers

    size = write_tokenizer(folder, Path("train.txt").read_text()).get_vocab_size()
    torch.manual_seed(0)
    config = transformers.GPT2Config(
        vocab_size=size, n_positions=12, n_embd=16, n_layer=1, n_head=2, bos_token_id=0, eos_token_id=0
    )
    model = transformers.GPT2LMHeadModel(config)
    model.save_pretrained(folder)
    return model.eval()


def write_image_model(folder="tiny-resnet", classes=3):
    import transformers

    torch.manual_seed(0)
    config = transformers.ResNetConfig(
        embedding_size=8, hidden_sizes=[8], depths=[1], layer_type="basic", num_labels=classes
    )
    model = transformers.ResNetForImageClassification(config)
    model.save_pretrained(folder)
    preprocessor = {"size": 16, "image_mean": [0.1, 0.2, 0.3], "image_std": [0.5, 0.6, 0.7]}
    Path(folder, "preprocessor_config.json").write_text(json.dumps(preprocessor))
    return model.eval()


def write_chat_model(folder="tiny-chat"):
    """Its turns end with a token of their own. As with GPT-2, no file names its start token: its class does."""
    write_language_model(folder)
    described = {"tokenizer_class": "GPT2Tokenizer", "pad_token": "~", "padding_side": "left"}
    Path(folder, "tokenizer_config.json").write_text(json.dumps(described))
    Path(folder, "chat_template.jinja").write_text("{% for m in messages %}{{ bos_token }}{{ m.content }}|{% endfor %}")
    turn_end = tokenizers.Tokenizer.from_file(f"{folder}/tokenizer.json").token_to_id("|")
    generation = {"eos_token_id": [turn_end, 0], "do_sample": True, "temperature": 0.6, "repetition_penalty": 1.1}
    Path(folder, "generation_config.json").write_text(json.dumps(generation))
