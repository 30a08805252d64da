"""LSTM, GRU and plain RNN language models, as in Zaremba, Sutskever and Vinyals (2014)."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from raytrain.config.models import RecurrentSettings
from raytrain.models.kernels import Linear

_CELLS = {"lstm": nn.LSTM, "gru": nn.GRU, "rnn": nn.RNN}


class RecurrentLanguageModel(nn.Module):
    recurrent = True

    def __init__(self, settings: RecurrentSettings, vocabulary_size: int) -> None:
        super().__init__()
        width, self.dropout = settings.hidden, settings.dropout
        self.embedding = nn.Embedding(vocabulary_size, width)
        # Single layers, because reseeding makes cuDNN rebuild the dropout state of a stacked RNN.
        self.layers = nn.ModuleList(
            _CELLS[settings.kind](width, width, batch_first=True) for _ in range(settings.layers)
        )
        self.output = Linear(width, vocabulary_size)
        if settings.tied:
            self.output.weight = self.embedding.weight
        if settings.init_range:
            for parameter in self.parameters():
                nn.init.uniform_(parameter, -settings.init_range, settings.init_range)
        else:
            nn.init.uniform_(self.embedding.weight, -0.1, 0.1)
            nn.init.zeros_(self.output.bias)

    def forward(self, tokens: Tensor, state: dict[str, Tensor] | None = None) -> tuple[Tensor, dict[str, Tensor]]:
        """Logits (rows, time, vocabulary) for tokens (rows, time), and the state to go on from, each (rows, width)."""
        return self.with_activations(tokens, state)[:2]

    def with_activations(
        self, tokens: Tensor, state: dict[str, Tensor] | None
    ) -> tuple[Tensor, dict[str, Tensor], Tensor, Tensor]:
        """Also the last layer's output, before and after its dropout."""
        after: dict[str, Tensor] = {}
        hidden = F.dropout(self.embedding(tokens), self.dropout, self.training)  # (rows, time, width)
        for index, layer in enumerate(self.layers):
            names = [f"{index}.hidden", f"{index}.cell"] if isinstance(layer, nn.LSTM) else [f"{index}.hidden"]
            before = tuple(state[name][None].contiguous() for name in names) if state else None
            # Many CPUs have no bf16 LSTM, and state that is carried for a whole epoch should keep its digits.
            with torch.autocast(tokens.device.type, enabled=False):
                raw, last = layer(hidden, before[0] if before and len(names) == 1 else before)
            after.update(zip(names, (part[0] for part in (last if len(names) > 1 else [last])), strict=True))
            hidden = F.dropout(raw, self.dropout, self.training)
        return self.output(hidden), after, raw, hidden
