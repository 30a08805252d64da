"""AWD-LSTM (Merity, Keskar and Socher, 2018), and the same with the QRNN of Bradbury et al. (2017) as its layer."""

import itertools

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from raytrain.config.models import AwdSettings
from raytrain.models.linear import Linear
from raytrain.models.scan import linear_recurrence

State = dict[str, Tensor]
"""One layer's recurrent state, each tensor (batch, width)."""


class AwdLanguageModel(nn.Module):
    """A recurrent language model with embedding dropout, locked dropout and DropConnect on its weights."""

    recurrent = True

    def __init__(self, settings: AwdSettings, vocabulary_size: int) -> None:
        super().__init__()
        self.settings = settings
        widths = [settings.embedding, *[settings.hidden] * (settings.layers - 1), settings.embedding]
        self.embedding = nn.Embedding(vocabulary_size, settings.embedding)
        self.layers = nn.ModuleList(
            Qrnn(input_size, hidden_size, settings.weight_drop, window=2 if index == 0 else 1)
            if settings.kind == "qrnn"
            else WeightDroppedLstm(input_size, hidden_size, settings.weight_drop)
            for index, (input_size, hidden_size) in enumerate(itertools.pairwise(widths))
        )
        self.output = Linear(settings.embedding, vocabulary_size)
        if settings.tied:
            self.output.weight = self.embedding.weight
        nn.init.uniform_(self.embedding.weight, -0.1, 0.1)
        nn.init.uniform_(self.output.weight, -0.1, 0.1)
        nn.init.zeros_(self.output.bias)

    def forward(
        self, tokens: Tensor, state: list[State] | None = None, apply_output: bool = True
    ) -> tuple[Tensor, list[State]]:
        """Maps tokens (batch, time) to logits (batch, time, vocabulary), or else to their input, and the next state."""
        dropped, next_state, _ = self.with_activations(tokens, state)
        return self.output(dropped) if apply_output else dropped, next_state

    def with_activations(self, tokens: Tensor, state: list[State] | None) -> tuple[Tensor, list[State], Tensor]:
        """Returns the last layer's output (batch, time, width), the next state, and that output before dropout."""
        settings = self.settings
        word_mask = self._mask(self.embedding.weight, (len(self.embedding.weight), 1), settings.embedding_dropout)
        hidden = self._locked_dropout(self.embedding(tokens) * word_mask[tokens], settings.input_dropout)
        next_state = []
        for index, layer in enumerate(self.layers):
            if index > 0:
                hidden = self._locked_dropout(hidden, settings.layer_dropout)
            hidden, layer_state = layer(hidden, state[index] if state else None)
            next_state.append(layer_state)
        return self._locked_dropout(hidden, settings.dropout), next_state, hidden

    def _locked_dropout(self, hidden: Tensor, rate: float) -> Tensor:
        """Applies the same dropout mask at every time step."""
        return hidden * self._mask(hidden, (len(hidden), 1, hidden.shape[2]), rate)

    def _mask(self, like: Tensor, shape: tuple[int, ...], rate: float) -> Tensor:
        return F.dropout(like.new_ones(shape), rate, self.training)


class WeightDroppedLstm(nn.Module):
    """One LSTM layer with DropConnect on its hidden-to-hidden weights.

    It calls the kernel itself, because nn.LSTM owns its weights, and replacing them at every call conflicts with cuDNN.
    """

    def __init__(self, input_size: int, hidden_size: int, weight_drop: float) -> None:
        super().__init__()
        self.hidden_size = hidden_size
        self.weight_drop = weight_drop

        def uniform(*shape: int) -> nn.Parameter:
            return nn.Parameter(torch.empty(shape).uniform_(-(hidden_size**-0.5), hidden_size**-0.5))

        self.input_weight = uniform(4 * hidden_size, input_size)
        self.hidden_weight = uniform(4 * hidden_size, hidden_size)
        self.input_bias = uniform(4 * hidden_size)
        self.hidden_bias = uniform(4 * hidden_size)

    def forward(self, inputs: Tensor, state: State | None) -> tuple[Tensor, State]:
        """Maps inputs (batch, time, input_size) to outputs (batch, time, hidden_size) and the next state."""
        dropped = F.dropout(self.hidden_weight, self.weight_drop, self.training)
        weights: list[Tensor] = [self.input_weight, dropped, self.input_bias, self.hidden_bias]
        if inputs.is_cuda:  # cuDNN warns at every call unless they lie in one block, in this order.
            flat = torch.cat([weight.flatten() for weight in weights])
            parts = flat.split([weight.numel() for weight in weights])
            weights = [part.view_as(weight) for part, weight in zip(parts, weights, strict=True)]
        zeros = dropped.new_zeros(len(inputs), self.hidden_size)
        initial = [(state[name] if state else zeros)[None].contiguous() for name in ("hidden", "cell")]
        # Many CPUs have no bf16 LSTM, and state that is carried for a whole epoch should keep its precision.
        with torch.autocast(inputs.device.type, enabled=False):
            # After the weights: has_biases, num_layers, dropout, train, bidirectional, batch_first.
            outputs, hidden, cell = torch.lstm(
                inputs.to(zeros.dtype), initial, weights, True, 1, 0.0, torch.is_grad_enabled(), False, True
            )
        return outputs, {"hidden": hidden[0], "cell": cell[0]}


class Qrnn(nn.Module):
    """One quasi-recurrent layer: a causal convolution over a `window` of 1 or 2 tokens, and then fo-pooling."""

    def __init__(self, input_size: int, hidden_size: int, weight_drop: float, window: int) -> None:
        super().__init__()
        self.weight_drop = weight_drop
        self.window = window
        self.gates = nn.Linear(window * input_size, 3 * hidden_size)

    def forward(self, inputs: Tensor, state: State | None) -> tuple[Tensor, State]:
        """Maps inputs (batch, time, input_size) to outputs (batch, time, hidden_size) and the next state."""
        next_state = {}
        if self.window == 2:
            previous = state["input"][:, None] if state else torch.zeros_like(inputs[:, :1])
            next_state["input"] = inputs[:, -1]
            inputs = torch.cat([inputs, torch.cat([previous, inputs[:, :-1]], 1)], 2)
        weight = F.dropout(self.gates.weight, self.weight_drop, self.training)
        candidate, forget, output = F.linear(inputs, weight, self.gates.bias).to(weight.dtype).chunk(3, 2)
        forget = forget.sigmoid()
        cell = state["cell"] if state else torch.zeros_like(forget[:, 0])
        cells = linear_recurrence(1 - forget, forget * candidate.tanh(), cell)
        return output.sigmoid() * cells, {**next_state, "cell": cells[:, -1]}
