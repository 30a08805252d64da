"""Users' files: finding, downloading, unpacking and decoding them."""
