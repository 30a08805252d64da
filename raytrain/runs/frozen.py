"""Names the weights that a run stores once, because it does not train them: a LoRA base, or a teacher."""

from collections.abc import Mapping

from raytrain.runs.checkpoints import StoredFile
from raytrain.storage.location import Location
from raytrain.storage.records import Record

FROZEN_FILE = "frozen.json"


class FrozenRecord(Record):
    """Describes the safetensors file in the run folder's `frozen` that a checkpoint's own files leave out."""

    stored: StoredFile
    aliases: dict[str, str] = {}
    """For each further name of a tied tensor, the one that it is stored under."""
    prefix: str = ""
    """What a task that wraps the model has put before the base's names."""
    transposed: list[str] = []
    """The adapted layers whose weight is (inputs, outputs), as GPT-2's are."""
    is_as_built: bool = True
    """Whether the base is as its model was built. Otherwise `init` has changed it."""

    @classmethod
    def among(cls, files: Mapping[str, bytes]) -> "FrozenRecord | None":
        return cls.model_validate_json(files[FROZEN_FILE]) if FROZEN_FILE in files else None

    def location(self, run: Location) -> Location:
        return self.stored.frozen_in(run, "weights.safetensors")
