"""Measures how far generated images lie from real ones: FID (Heusel et al., 2017) and KID (Bińkowski et al., 2018)."""

import math
import warnings
from typing import Any

import torch
from torch import Tensor, nn

from raytrain.config.features import FeatureSettings
from raytrain.config.importing import instantiate
from raytrain.config.section import SettingError
from raytrain.errors import InputError
from raytrain.rng import CPU, generators_restored, reseed
from raytrain.user_code.importer import user_code_errors

_KID_SUBSETS = 100
_KID_SUBSET_SIZE = 1000


class Features:
    """Holds the feature model outside the task's modules, so that it is neither trained nor saved."""

    def __init__(self, settings: FeatureSettings) -> None:
        self._settings = settings
        self._network: nn.Module | None = None

    def __call__(self, images: Tensor) -> Tensor:
        """Maps images to features (batch, features). They are rounded to 8 bits first, as saved images are."""
        network = self._loaded().to(images.device)
        with torch.autocast(images.device.type, enabled=False), user_code_errors("eval.features"):
            features = network((images.float().clamp(0, 1) * 255).round() / 255)
        if not isinstance(features, Tensor) or features.ndim < 2 or len(features) != len(images):
            raise InputError("eval.features must map images to a tensor (rows, features). Correct its forward.")
        return features.flatten(1).float()

    def _loaded(self) -> nn.Module:
        """Builds it at its first use, since a model that only generates needs none."""
        if self._network is None:
            _torchmetrics()
            with generators_restored(), user_code_errors("eval.features"):
                reseed(CPU, "features")
                try:
                    network = instantiate(self._settings, optional={})
                except SettingError as error:
                    raise InputError(f"eval.features.{error}") from None
            if not isinstance(network, nn.Module):
                raise InputError(f"eval.features must make a torch.nn.Module, not a {type(network).__name__}.")
            self._network = network.eval().requires_grad_(False)
        return self._network


def distances(real: Tensor, fake: Tensor) -> dict[str, float]:
    """Computes `fid` and `kid` from the features (rows, features) of both kinds of image.

    `kid_std` needs more rows than one subset holds. Otherwise all subsets are the same, and 0 would claim certainty.
    """
    if len(real) < 2 or not fake.isfinite().all():
        return dict.fromkeys(("fid", "kid"), math.nan)
    subsets = _KID_SUBSETS if len(real) > _KID_SUBSET_SIZE else 1
    fid_class, kid_class = _torchmetrics()
    given: Any = nn.Identity()
    given.num_features = real.shape[1]
    # Every rank has all the rows. The same subsets at each evaluation make the figures compare.
    with warnings.catch_warnings(action="ignore"), generators_restored():
        reseed(CPU, "kid")
        fid = fid_class(given, sync_on_compute=False)
        kid = kid_class(given, subsets, min(_KID_SUBSET_SIZE, len(real)), sync_on_compute=False)
        for metric in (fid, kid):
            metric.update(real.cpu().double(), real=True)
            metric.update(fake.cpu().double(), real=False)
        mean, deviation = kid.compute()
        figures = {"fid": float(fid.compute()), "kid": float(mean)}
    return {**figures, "kid_std": float(deviation)} if subsets > 1 else figures


def _torchmetrics() -> tuple[Any, Any]:
    try:
        from torchmetrics.image.fid import FrechetInceptionDistance
        from torchmetrics.image.kid import KernelInceptionDistance
    except ImportError:
        raise InputError("eval.features needs the torchmetrics package. Run: pip install torchmetrics") from None
    return FrechetInceptionDistance, KernelInceptionDistance
