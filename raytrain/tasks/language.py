"""Next-token prediction."""

import math
from collections.abc import Mapping

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from raytrain.config.tasks import LanguageSettings
from raytrain.data.batches import Batches, Lanes, LaneSizes
from raytrain.data.dataset import Split
from raytrain.data.token_batches import ParallelStreams, ShuffledWindows, stream_lanes, window_lanes
from raytrain.data.tokenizers import Tokenizer
from raytrain.tasks.task import Loss, Mode, Review, Sample, Slice, Task


class LanguageModelling(Task):
    """The model maps tokens to logits. One with `recurrent = True` maps tokens and a state to logits and a state."""

    unit = "tokens"
    metrics: Mapping[str, Mode] = {"loss": "min", "perplexity": "min", "accuracy": "max"}

    def __init__(self, model: nn.Module, settings: LanguageSettings, schema: Tokenizer) -> None:
        super().__init__(model)
        self.settings, self.tokenizer = settings, schema
        self.recurrent = getattr(model, "recurrent", False)

    def loss(self, rows: Slice) -> Loss:
        logits, carry = self._forward(rows["inputs"], rows.carry)
        logits, targets = logits.flatten(0, 1).float(), rows["targets"].flatten()  # (tokens, vocabulary), (tokens,)
        correct = (logits.detach().argmax(1) == targets).sum()
        return Loss(F.cross_entropy(logits, targets, reduction="sum"), len(targets), {"accuracy": correct}, carry)

    def summarize(self, means: dict[str, float], totals: Mapping[str, Tensor]) -> dict[str, float]:
        return {**means, "perplexity": math.inf if means["loss"] > 700 else math.exp(means["loss"])}

    def samples(self, review: Review) -> dict[str, Sample]:
        length = self.settings.sample_tokens
        return {"sample": self.generate("", length, temperature=0.8)} if length else {}

    def batches(self, split: Split, batch_size: int, seed: int) -> Batches:
        if self.recurrent:
            return ParallelStreams(split, batch_size, self.settings.window)
        return ShuffledWindows(split, batch_size, self.settings.window, seed)

    def lanes(self, split: Split, sizes: LaneSizes) -> Lanes:
        return (stream_lanes if self.recurrent else window_lanes)(
            split, sizes, self.settings.window, self.tokenizer.end
        )

    @torch.no_grad()
    def generate(self, prompt: str, length: int, temperature: float, top_k: int | None = None) -> str:
        """The prompt and `length` more tokens. It starts as a new document does."""
        ids = [self.tokenizer.end, *self.tokenizer.encode(prompt)]
        device = next(self.model.parameters()).device
        state, fed = None, 0
        for _ in range(length):
            inputs = ids[fed:] if self.recurrent else ids[-self.settings.window :]
            logits, state = self._forward(torch.tensor([inputs], device=device), state)
            fed = len(ids)
            ids.append(_draw(logits[0, -1].cpu().double(), temperature, top_k))
        return self.tokenizer.decode(ids[1:])

    def _forward(self, tokens: Tensor, state: dict[str, Tensor] | None) -> tuple[Tensor, dict[str, Tensor] | None]:
        return self.model(tokens, state) if self.recurrent else (self.model(tokens), None)


def _draw(logits: Tensor, temperature: float, top_k: int | None) -> int:
    if temperature == 0 or not logits.isfinite().all():
        return int(logits.argmax())
    best, ids = logits.topk(top_k) if top_k and top_k < len(logits) else (logits, torch.arange(len(logits)))
    return int(ids[torch.multinomial(((best - best.max()) / temperature).softmax(0), 1)])
