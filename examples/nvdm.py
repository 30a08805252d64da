"""NVDM (Miao, Yu and Blunsom, 2016), a variational model of bags of words: python nvdm.py [KEY=VALUE ...].

It reads the paragraphs of Python's language reference. `data.args.path=FILE` reads a document from each line instead.
`task.args.alternate=false` trains the encoder and the decoder jointly.
"""

import math
import re
import sys
from collections import Counter
from collections.abc import Mapping
from pathlib import Path
from pydoc_data.topics import topics

import torch
from torch import Tensor, nn

import raytrain

WORDS = 1000


class Bags(torch.utils.data.Dataset[tuple[Tensor, Tensor]]):
    """Gives each document's word counts, and its log-probability under a unigram model. Every tenth one validates."""

    def __init__(self, split: str, path: str | None = None) -> None:
        texts = Path(path).read_text("utf-8").splitlines() if path else "\n\n".join(topics.values()).split("\n\n")
        documents = [re.findall(r"\w\w+", text.lower()) for text in sorted(set(texts))]
        documents = [words for words in documents if len(words) >= 10]
        splits = {"valid": documents[::10], "train": [words for index, words in enumerate(documents) if index % 10]}
        counts = dict(Counter(word for words in splits["train"] for word in words).most_common(WORDS))
        ids = {word: index for index, word in enumerate(counts)}
        self.documents = []
        for words in splits[split]:
            self.documents.append(torch.tensor([ids[word] for word in words if word in ids], dtype=int))
        self.unigram = (torch.tensor(list(counts.values())) / sum(counts.values())).log()

    def __len__(self) -> int:
        return len(self.documents)

    def __getitem__(self, index: int) -> tuple[Tensor, Tensor]:
        words = self.documents[index]
        return torch.bincount(words, minlength=WORDS).float(), self.unigram[words].sum()


class Nvdm(nn.Module):
    """Encodes a bag of words as a Gaussian over topics, and decodes topics to the logits of words."""

    def __init__(self, hidden: int = 128, latent: int = 16) -> None:
        super().__init__()
        self.encoder = nn.Sequential(nn.Linear(WORDS, hidden), nn.Tanh(), nn.Linear(hidden, 2 * latent))
        self.decoder = nn.Linear(latent, WORDS)


class Bound(raytrain.Task):
    """Maximises the evidence lower bound, updating the encoder and the decoder in turn or together."""

    unit = "words"
    metrics = {"perplexity": "min"}

    def __init__(self, model: Nvdm, alternate: bool = True) -> None:
        super().__init__(model)
        self.alternate = alternate

    def phases(self) -> list[raytrain.Phase]:
        parts = [raytrain.Phase(name, part, self.loss) for name, part in self.model.named_children()]
        return parts if self.alternate else super().phases()

    def loss(self, rows: raytrain.Slice) -> raytrain.Loss:
        bags, unigram = rows
        mean, log_variance = self.model.encoder(bags).chunk(2, 1)
        topic = mean + (log_variance / 2).exp() * torch.randn_like(mean)
        reconstruction = -(bags * self.model.decoder(topic).log_softmax(1)).sum()
        kl = (mean.square() + log_variance.exp() - log_variance - 1).sum() / 2
        terms = {"reconstruction": reconstruction, "kl": kl, "unigram_loss": -unigram.sum()}
        return raytrain.Loss(reconstruction + kl, bags.sum(), terms)

    def summarize(self, means: dict[str, float], totals: Mapping[str, Tensor]) -> dict[str, float]:
        """The loss is the negative evidence lower bound, so this perplexity is an upper bound."""
        return {**means, "perplexity": math.exp(means["loss"]), "unigram_perplexity": math.exp(means["unigram_loss"])}


CONFIG = {
    "run": {"dir": "runs/nvdm"},
    "data": Bags,
    "model": Nvdm,
    "task": Bound,
    "optimizer": {"lr": 1e-2, "schedule": "cosine"},
    "train": {"epochs": 30, "batch_size": 128, "micro_batch_size": 64},
    "cluster": {"workers": "auto"},
}

if __name__ == "__main__":
    raytrain.train(CONFIG, *sys.argv[1:])
