"""LSTM, GRU and plain RNN language models, as in Zaremba, Sutskever and Vinyals (2014)."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from raytrain.config.models import RecurrentSettings
from raytrain.models.linear import Linear

_CELLS = {"lstm": nn.LSTM, "gru": nn.GRU, "rnn": nn.RNN}

State = dict[str, Tensor]
"""The hidden state of every layer, and an LSTM's cell, each (batch, width)."""


class RecurrentLanguageModel(nn.Module):
    """A language model with a stack of recurrent layers, and dropout between them but not over time."""

    recurrent = True

    def __init__(self, settings: RecurrentSettings, vocabulary_size: int) -> None:
        super().__init__()
        width = settings.hidden
        self.dropout = settings.dropout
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

    def forward(self, tokens: Tensor, state: State | None = None, apply_output: bool = True) -> tuple[Tensor, State]:
        """Maps tokens (batch, time) to logits (batch, time, vocabulary), or else to their input, and the next state."""
        dropped, next_state, _ = self.with_activations(tokens, state)
        return self.output(dropped) if apply_output else dropped, next_state

    def with_activations(self, tokens: Tensor, state: State | None) -> tuple[Tensor, State, Tensor]:
        """Returns the last layer's output (batch, time, width), the next state, and that output before dropout."""
        next_state: State = {}
        x = F.dropout(self.embedding(tokens), self.dropout, self.training)  # (batch, time, width)
        for index, layer in enumerate(self.layers):
            hidden_key = f"{index}.hidden"
            cell_key = f"{index}.cell"
            hidden: Any = state[hidden_key][None].contiguous() if state else None  # (1, batch, width)
            # Many CPUs have no bf16 LSTM, and state that is carried for a whole epoch should keep its precision.
            with torch.autocast(tokens.device.type, enabled=False):
                if isinstance(layer, nn.LSTM):
                    initial = (hidden, state[cell_key][None].contiguous()) if state else None
                    outputs, (hidden, cell) = layer(x, initial)
                    next_state |= {hidden_key: hidden[0], cell_key: cell[0]}
                else:
                    outputs, hidden = layer(x, hidden)
                    next_state[hidden_key] = hidden[0]
            x = F.dropout(outputs, self.dropout, self.training)
        return x, next_state, outputs
