"""The cache that lets all prompts for one image share its encoding."""

import threading
from collections.abc import Callable

from trackcore.arrays import Array
from trackcore.masks.segmentation import EncodedImage


class EncodingCache(threading.local):
    """Holds each thread's last image and its encoding."""

    def __init__(self) -> None:
        self._entry: tuple[Array, EncodedImage] | None = None

    def get_encoding(self, image: Array, encode: Callable[[Array], EncodedImage]) -> EncodedImage:
        """Return the cached encoding if `image` is the same array object as last time, and else `encode(image)`."""
        if self._entry is None or self._entry[0] is not image:
            self._entry = (image, encode(image))
        return self._entry[1]
