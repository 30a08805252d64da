"""What `text-classifier` does, with transformers' Trainer: with_trainer.py MODEL TRAIN.jsonl VALID.jsonl SETTINGS.

A row has `text`, perhaps `pair`, and a `label`, which is a class or a float. SETTINGS is JSON, with more training
arguments. It prints the last epoch's validation metrics as JSON.
"""

import json
import sys
import tempfile

import scipy.stats
import transformers


def metrics(prediction):
    scores, labels = prediction
    if scores.shape[1] > 1:
        return {"accuracy": (scores.argmax(1) == labels).mean()}
    return {
        "pearson": scipy.stats.pearsonr(scores[:, 0], labels)[0].item(),
        "spearman": scipy.stats.spearmanr(scores[:, 0], labels)[0].item(),
    }


def main():
    name, *files, settings = sys.argv[1:]
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    splits = []
    for file in files:
        with open(file) as lines:
            rows = list(map(json.loads, lines))
        splits.append([{**tokenizer(row["text"], row.get("pair")), "label": row["label"]} for row in rows])
    labels = {row["label"] for row in splits[0]}
    width = 1 if isinstance(min(labels), float) else len(labels)
    with tempfile.TemporaryDirectory() as folder:
        common = {"use_cpu": True, "per_device_train_batch_size": 32, "per_device_eval_batch_size": 32}
        quiet = {"report_to": "none", "save_strategy": "no", "disable_tqdm": True}
        trainer = transformers.Trainer(
            model_init=lambda: transformers.AutoModelForSequenceClassification.from_pretrained(name, num_labels=width),
            args=transformers.TrainingArguments(folder, **common | quiet | json.loads(settings)),
            train_dataset=splits[0],
            eval_dataset=splits[1],
            processing_class=tokenizer,
            compute_metrics=metrics,
        )
        seconds = trainer.train().metrics["train_runtime"]
        scores = {name.removeprefix("eval_"): value for name, value in trainer.evaluate().items()}
    print(json.dumps({**scores, "seconds": seconds}))


if __name__ == "__main__":
    main()
