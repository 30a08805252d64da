"""A classifier's preprocessing in Hugging Face's terms, where they can express it."""

from typing import Any

from PIL.Image import Resampling

from raytrain.config.data import DataSettings, ImageSettings
from raytrain.data.images.schema import ImageSchema
from raytrain.errors import InputError


def image_processor(data: DataSettings, schema: ImageSchema, own: dict[str, Any]) -> dict[str, Any]:
    """A preprocessor_config.json. `own` is the size, mean and deviation that the model gives to a prepared image."""
    channels = len(own["image_mean"])
    side = own["size"]["height"]
    if not isinstance(data, ImageSettings):
        # A Dataset's images reach the model as they are, and it stretches them.
        sizing = {"size": own["size"], "do_center_crop": False, "resample": Resampling.BILINEAR}
    else:
        _require_expressible(data, schema, own["size"], channels)
        # A run scales a file to the data's size, and then to the model's. A processor scales once, so it takes the
        # filter of the last scaling that changes the image.
        resample = Resampling.BICUBIC if schema.shape.height == side else Resampling.BILINEAR
        sizing = {
            "size": {"shortest_edge": side},
            "do_center_crop": True,
            "crop_size": own["size"],
            "resample": resample,
        }
    return {
        "image_processor_type": "BitImageProcessor",  # The plain one: it scales, crops and normalises.
        "do_convert_rgb": channels == 3,
        "do_resize": True,
        "do_normalize": True,
        **own,
        **sizing,
    }


def _require_expressible(data: ImageSettings, schema: ImageSchema, size: dict[str, int], channels: int) -> None:
    def refusal(step: str, remedy: str) -> InputError:
        return InputError(
            f"This run {step}, which Hugging Face's image processors cannot do, so the export would answer otherwise. "
            f"Choose --format mlflow, or train {remedy}."
        )

    shape = schema.shape
    if size["height"] != size["width"]:
        raise refusal(f"crops images and stretches them to {size['height']} × {size['width']}", "with model.size set")
    if shape.height != shape.width:
        step = f"crops images to {shape.height} × {shape.width} and then stretches them to a square"
        raise refusal(step, f"with data.size={size['height']}")
    if data.channels == 1 and channels != 1:
        raise refusal("turns images grey", "without data.channels")
    if schema.levels:
        raise refusal("scales 16-bit or float images to 8 bits", "on 8-bit images")
