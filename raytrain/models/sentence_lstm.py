"""An LSTM that classifies or scores a text, or a pair of texts."""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from raytrain.config.models import SentenceLstmSettings
from raytrain.data.sequences.schema import TextsSchema
from raytrain.data.text.tokenizers.subword import SubwordTokenizer


class SentenceLstm(nn.Module):
    """Encodes a text as the maximum over its words of an LSTM in each direction (Conneau et al., 2017).

    A pair's two encodings meet through their product and their distance (Tai, Socher and Manning, 2015).
    """

    def __init__(self, settings: SentenceLstmSettings, schema: TextsSchema) -> None:
        super().__init__()
        self.dropout = settings.dropout
        # A subword tokenizer joins a pair into one text.
        texts = 1 if isinstance(schema.tokenizer, SubwordTokenizer) else len(schema.text_columns)
        self.embedding = nn.Embedding(len(schema.tokenizer.vocabulary), settings.embedding)
        self.forwards = nn.LSTM(settings.embedding, settings.hidden, batch_first=True)
        self.backwards = nn.LSTM(settings.embedding, settings.hidden, batch_first=True)
        self.hidden = nn.Linear(2 * texts * settings.hidden, settings.hidden)
        self.output = nn.Linear(settings.hidden, len(schema.classes) or 1)
        nn.init.normal_(self.embedding.weight, std=0.5)
        nn.init.constant_(self.output.bias, schema.mean)

    def forward(
        self,
        input_ids: Tensor,
        attention_mask: Tensor,
        pair_input_ids: Tensor | None = None,
        pair_attention_mask: Tensor | None = None,
    ) -> Tensor:
        """Maps ids and masks (batch, time), padded on the right, to logits (batch, classes) or numbers (batch, 1)."""
        features = self.encode(input_ids, attention_mask)
        if pair_input_ids is not None and pair_attention_mask is not None:
            other = self.encode(pair_input_ids, pair_attention_mask)
            features = torch.cat([features * other, (features - other).abs()], 1)
        outputs: Tensor = self.output(self.hidden(features).tanh())
        return outputs

    def encode(self, ids: Tensor, mask: Tensor) -> Tensor:
        """Returns each text's encoding (batch, 2 * hidden)."""
        from_the_end = (mask.sum(1, keepdim=True) - 1 - torch.arange(ids.shape[1], device=ids.device)).clamp(min=0)
        states = []
        for lstm, ordered in ((self.forwards, ids), (self.backwards, ids.gather(1, from_the_end))):
            vectors = F.dropout(self.embedding(ordered), self.dropout, self.training)
            with torch.autocast(ids.device.type, enabled=False):  # Many CPUs have no bf16 LSTM.
                states.append(lstm(vectors)[0])
        return torch.cat(states, 2).masked_fill(mask[:, :, None] == 0, -math.inf).amax(1)
