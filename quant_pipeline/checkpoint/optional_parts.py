"""Recognize the MTP layers and the vision encoder, which a model can generate text without.

Some publishers keep these in a file that the index omits. Nothing fails when they are lost, so we
have to look for them whenever the config declares them.
"""

import re
from collections.abc import Collection
from dataclasses import dataclass

from quant_pipeline.checkpoint.config import Config, sees_images, text_config
from quant_pipeline.checkpoint.names import decoder_layer

MTP, VISION = "mtp", "vision_config"
_MTP_COUNTS = (
    "num_nextn_predict_layers",
    "mtp_num_hidden_layers",
    "num_mtp_layers",
    "num_mtp_modules",
)
_MTP_MODULE = re.compile(r"(\w+\.){0,2}mtp\w*\.")
_VISION_MODULE = re.compile(
    r"(\w+\.){0,2}(vis(ion|ual)\w*|vit\w*|embed_vision|multi_modal_projector|mm_projector)\."
)


@dataclass(frozen=True)
class OptionalParts:
    config: Config

    @property
    def mtp_layers(self) -> int:
        text = text_config(self.config)
        parts = (self.config, text, self.config.get("mtp_config"), text.get("mtp_config"))
        counts = (part.get(key) for part in parts if isinstance(part, dict) for key in _MTP_COUNTS)
        return next((count for count in counts if count and isinstance(count, int)), 0)

    @property
    def promised(self) -> set[str]:
        """The optional parts that the config declares."""
        promises = {MTP: self.mtp_layers, VISION: sees_images(self.config)}
        return {part for part, is_promised in promises.items() if is_promised}

    def part_of(self, tensor: str) -> str | None:
        """Return the declared optional part that a tensor belongs to, or None."""
        if _VISION_MODULE.match(tensor):
            return VISION if sees_images(self.config) else None
        if _MTP_MODULE.match(tensor):
            return MTP if self.mtp_layers else None
        # DeepSeek and GLM number their MTP layers after the decoder's last.
        place = self._layers_past_the_last(tensor)
        return MTP if place is not None and 0 <= place < self.mtp_layers else None

    def lacking(self, tensors: Collection[str]) -> set[str]:
        """Return the declared parts that `tensors` lack, wholly or (for MTP layers) in part."""
        present = {name: part for name in tensors if (part := self.part_of(name))}
        numbered = {self._layers_past_the_last(name) for name in present} - {None}
        incomplete = {MTP} if 0 < len(numbered) < self.mtp_layers else set()
        return self.promised - {*present.values()} | incomplete

    def is_in_decoder(self, tensor: str) -> bool:
        place = self._layers_past_the_last(tensor)
        return place is not None and place < 0 and not self.part_of(tensor)

    def _layers_past_the_last(self, tensor: str) -> int | None:
        """Return a tensor's layer index minus the decoder's depth, so the first MTP layer is 0."""
        layer, depth = decoder_layer(tensor), text_config(self.config).get("num_hidden_layers")
        is_numbered = layer and isinstance(depth, int) and not _MTP_MODULE.match(tensor)
        return layer[1] - depth if layer and depth and is_numbered else None
