"""A cache of image features, which stays valid across steps while the vision encoder is frozen."""

from collections import OrderedDict
from collections.abc import Callable, Sequence

from torch import Tensor

from foresight_train.loop.messages import ImageRef

MAX_CACHE_BYTES = 512 << 20
_MAX_PIXELS_PER_BATCH = 1 << 20


class FeatureCache:
    """An LRU cache of the outputs of `encode`, which maps images to [images, ...] features."""

    def __init__(self, encode: Callable[[Sequence[ImageRef]], Tensor]) -> None:
        self._encode = encode
        self._features: OrderedDict[ImageRef, Tensor] = OrderedDict()

    def clear(self) -> None:
        """Evict all features."""
        self._features.clear()

    def get_features(self, images: Sequence[ImageRef]) -> list[Tensor]:
        """Return the features of `images`, all of one size. Cache misses are encoded in batches."""
        missing = [image for image in images if image not in self._features]
        width, height = images[0].size
        batch_size = max(1, _MAX_PIXELS_PER_BATCH // (width * height))
        for start in range(0, len(missing), batch_size):
            batch = missing[start : start + batch_size]
            # A view would keep the memory of its whole batch after the others are evicted.
            self._features.update(zip(batch, map(Tensor.clone, self._encode(batch)), strict=True))
        for image in images:
            self._features.move_to_end(image)
        features = [self._features[image] for image in images]
        while len(self._features) * features[0].nbytes > MAX_CACHE_BYTES:
            self._features.popitem(last=False)
        return features
