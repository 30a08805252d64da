"""The arrays of an `.npz`, whose headers may claim any size."""

import math
import os

import numpy as np

from raytrain.data.prepared.shards import Array
from raytrain.errors import InputError


def read_array(archive: np.lib.npyio.NpzFile, name: str, where: str) -> Array:
    """NumPy sets aside what the header asks for before it reads a value."""
    assert archive.zip is not None
    member = archive.zip.getinfo(archive.zip.namelist()[archive.files.index(name)])
    with archive.zip.open(member) as stream:
        is_first_version = np.lib.format.read_magic(stream) == (1, 0)
        read_header = np.lib.format.read_array_header_1_0 if is_first_version else np.lib.format.read_array_header_2_0
        shape, _, dtype = read_header(stream)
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
