"""AWD-LSTM (Merity, Keskar and Socher, 2018), and the same with the QRNN of Bradbury et al. (2017) as its layer."""

import itertools

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from raytrain.config.models import AwdSettings
from raytrain.models.kernels import Linear

State = dict[str, Tensor]


class AwdLanguageModel(nn.Module):
    recurrent = True

    def __init__(self, settings: AwdSettings, vocabulary_size: int) -> None:
        super().__init__()
        self.settings = settings
        widths = [settings.embedding, *[settings.hidden] * (settings.layers - 1), settings.embedding]
        self.embedding = nn.Embedding(vocabulary_size, settings.embedding)
        self.layers = nn.ModuleList(
            Qrnn(inputs, outputs, settings.weight_drop, looks_back=not index)
            if settings.kind == "qrnn"
            else WeightDroppedLstm(inputs, outputs, settings.weight_drop)
            for index, (inputs, outputs) in enumerate(itertools.pairwise(widths))
        )
        self.output = Linear(settings.embedding, vocabulary_size)
        if settings.tied:
            self.output.weight = self.embedding.weight
        nn.init.uniform_(self.embedding.weight, -0.1, 0.1)
        nn.init.uniform_(self.output.weight, -0.1, 0.1)
        nn.init.zeros_(self.output.bias)

    def forward(self, tokens: Tensor, state: list[State] | None = None) -> tuple[Tensor, list[State]]:
        """Logits (rows, time, vocabulary) for tokens (rows, time), and each layer's state to go on from."""
        return self.with_activations(tokens, state)[:2]

    def with_activations(self, tokens: Tensor, state: list[State] | None) -> tuple[Tensor, list[State], Tensor, Tensor]:
        """Also the last layer's output (rows, time, width), before and after its dropout."""
        settings, after = self.settings, []
        kept_words = self._mask(self.embedding.weight, (len(self.embedding.weight), 1), settings.embedding_dropout)
        hidden = self._locked(self.embedding(tokens) * kept_words[tokens], settings.input_dropout)
        for index, layer in enumerate(self.layers):
            hidden = self._locked(hidden, settings.layer_dropout) if index else hidden
            hidden, last = layer(hidden, state[index] if state else None)
            after.append(last)
        dropped = self._locked(hidden, settings.dropout)
        return self.output(dropped), after, hidden, dropped

    def _locked(self, hidden: Tensor, rate: float) -> Tensor:
        return hidden * self._mask(hidden, (len(hidden), 1, hidden.shape[2]), rate)

    def _mask(self, like: Tensor, shape: tuple[int, ...], rate: float) -> Tensor:
        return F.dropout(like.new_ones(shape), rate, self.training)


class WeightDroppedLstm(nn.Module):
    """It calls the kernel itself, because nn.LSTM owns its weights, and swapping them in fights cuDNN."""

    def __init__(self, inputs: int, outputs: int, weight_drop: float) -> None:
        super().__init__()
        self.width, self.weight_drop = outputs, weight_drop

        def uniform(*shape: int) -> nn.Parameter:
            return nn.Parameter(torch.empty(shape).uniform_(-(outputs**-0.5), outputs**-0.5))

        self.input_weight, self.hidden_weight = uniform(4 * outputs, inputs), uniform(4 * outputs, outputs)
        self.input_bias, self.hidden_bias = uniform(4 * outputs), uniform(4 * outputs)

    def forward(self, inputs: Tensor, state: State | None) -> tuple[Tensor, State]:
        dropped = F.dropout(self.hidden_weight, self.weight_drop, self.training)
        weights: list[Tensor] = [self.input_weight, dropped, self.input_bias, self.hidden_bias]
        if inputs.is_cuda:  # cuDNN warns at every call unless they lie in one block, in this order.
            parts = torch.cat([each.flatten() for each in weights]).split([each.numel() for each in weights])
            weights = [part.view_as(each) for part, each in zip(parts, weights, strict=True)]
        zeros = dropped.new_zeros(len(inputs), self.width)
        before = [(state[name] if state else zeros)[None].contiguous() for name in ("hidden", "cell")]
        # Many CPUs have no bf16 LSTM, and state that is carried for a whole epoch should keep its digits.
        with torch.autocast(inputs.device.type, enabled=False):
            outputs, hidden, cell = torch.lstm(
                inputs.to(zeros.dtype), before, weights, True, 1, 0.0, torch.is_grad_enabled(), False, True
            )
        return outputs, {"hidden": hidden[0], "cell": cell[0]}


class Qrnn(nn.Module):
    """With an output gate. Its gates see this token, and the one before if it `looks_back`."""

    def __init__(self, inputs: int, outputs: int, weight_drop: float, looks_back: bool) -> None:
        super().__init__()
        self.weight_drop, self.looks_back = weight_drop, looks_back
        self.gates = nn.Linear(inputs * (1 + looks_back), 3 * outputs)

    def forward(self, inputs: Tensor, state: State | None) -> tuple[Tensor, State]:
        after = {}
        if self.looks_back:
            previous = state["input"][:, None] if state else torch.zeros_like(inputs[:, :1])
            after["input"] = inputs[:, -1]
            inputs = torch.cat([inputs, torch.cat([previous, inputs[:, :-1]], 1)], 2)
        weight = F.dropout(self.gates.weight, self.weight_drop, self.training)
        candidate, forget, output = F.linear(inputs, weight, self.gates.bias).to(weight.dtype).chunk(3, 2)
        forget = forget.sigmoid()
        cell, cells = state["cell"] if state else torch.zeros_like(forget[:, 0]), []
        for new, kept in zip((forget * candidate.tanh()).unbind(1), (1 - forget).unbind(1), strict=True):
            cells.append(cell := torch.addcmul(new, kept, cell))
        return output.sigmoid() * torch.stack(cells, 1), {**after, "cell": cell}
