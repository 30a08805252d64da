"""The tokenizer whose tokens are UTF-8 bytes."""

import itertools
from collections.abc import Iterable, Iterator

import numpy as np

from raytrain.data.arrays import Array
from raytrain.data.text.tokenizers.base import Tokenizer


class ByteTokenizer(Tokenizer):
    """This has a token for each byte and an end token, so it reads any text, with nothing to fit."""

    name = "byte"
    end = 256
    vocabulary = [*(chr(byte) if byte < 128 else f"<0x{byte:02X}>" for byte in range(256)), "<eos>"]

    def encode_stream(self, pieces: Iterable[str], before: str = "") -> Iterator[Array]:
        return (np.frombuffer(piece.encode(errors="replace"), np.uint8) for piece in pieces)

    def decode(self, ids: Iterable[int]) -> str:
        content = itertools.chain.from_iterable(b"<eos>" if index == self.end else [index] for index in ids)
        return bytes(content).decode(errors="replace")

    def _encode_within_document(self, text: str) -> list[int]:
        return list(text.encode())
