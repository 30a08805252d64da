"""Describes a classifier's preprocessing as a Hugging Face image processor, or refuses if none can do it."""

from typing import Any

from PIL.Image import Resampling

from raytrain.config.data import DataSettings, PictureSettings
from raytrain.data.images.schema import ImageSchema
from raytrain.errors import InputError


def image_processor(data: DataSettings, schema: ImageSchema, preprocessor: dict[str, Any]) -> dict[str, Any]:
    """Returns a preprocessor_config.json. `preprocessor` has the size, mean and deviation that the model applies."""
    channels = len(preprocessor["image_mean"])
    side = preprocessor["size"]["height"]
    if data.is_preprocessed_by_user or not isinstance(data, PictureSettings):
        # A Dataset's images reach the model as they are, and it stretches them.
        sizing = {"size": preprocessor["size"], "do_center_crop": False, "resample": Resampling.BILINEAR}
    else:
        _require_expressible(data, schema, preprocessor["size"], channels)
        # A run scales a file to the data's size, and then to the model's. A processor scales once, so it takes the
        # filter of the last scaling that changes the image.
        resample = Resampling.BICUBIC if schema.shape.height == side else Resampling.BILINEAR
        sizing = {
            "size": {"shortest_edge": round(side / (schema.crop or 1))},
            "do_center_crop": True,
            "crop_size": preprocessor["size"],
            "resample": resample,
        }
    return {
        "image_processor_type": "BitImageProcessor",  # The plain one: it scales, crops and normalises.
        "do_convert_rgb": channels == 3,
        "do_resize": True,
        "do_normalize": True,
        **preprocessor,
        **sizing,
    }


def _require_expressible(data: PictureSettings, schema: ImageSchema, size: dict[str, int], channels: int) -> None:
    shape = schema.shape
    if size["height"] != size["width"]:
        step = f"crops images and stretches them to {size['height']} × {size['width']}"
        remedy = "with model.size set"
    elif shape.height != shape.width:
        step = f"crops images to {shape.height} × {shape.width} and then stretches them to a square"
        remedy = f"with data.size={size['height']}"
    elif data.channels == 1 and channels != 1:
        step = "turns images grey"
        remedy = "without data.channels"
    elif schema.levels:
        step = "scales 16-bit or float images to 8 bits"
        remedy = "on 8-bit images"
    else:
        return
    raise InputError(
        f"This run {step}, which Hugging Face's image processors cannot do, so the export would answer otherwise. "
        f"Choose --format mlflow, or train {remedy}."
    )
