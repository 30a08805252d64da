"""Reads an array from an `.npz` without trusting the size that its header claims."""

import math
import os

import numpy as np

from raytrain.data.arrays import Array
from raytrain.errors import InputError


def read_array(archive: np.lib.npyio.NpzFile, name: str, where: str) -> Array:
    """Checks the array's size and then reads it, since NumPy allocates what the header asks for before reading."""
    assert archive.zip is not None
    member = archive.zip.getinfo(archive.zip.namelist()[archive.files.index(name)])
    with archive.zip.open(member) as stream:
        if np.lib.format.read_magic(stream) == (1, 0):
            shape, _, dtype = np.lib.format.read_array_header_1_0(stream)
        else:
            shape, _, dtype = np.lib.format.read_array_header_2_0(stream)
    # Rows of no size still take time and memory to go through.
    size = math.prod(max(1, side) for side in shape) * max(1, dtype.itemsize)
    if size > member.file_size and shape[:1] != (0,) and not dtype.hasobject:
        raise ValueError(f"its array {name} claims the shape {shape}, and holds only {member.file_size:,} bytes")
    too_large = InputError(f"{where}: {name} takes {size:,} bytes, which is too much to read whole. Save it in parts.")
    if size > os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") / 2:
        raise too_large
    try:
        return np.atleast_1d(archive[name])
    except MemoryError:
        raise too_large from None
