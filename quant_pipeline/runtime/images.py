"""Store the images of a data set's sequences, and turn them into model inputs.

Stages pass only tokens around, so a sequence's images are looked up by a hash of its tokens. The
original files are stored, because a processor's pixel tensors are a hundred times larger.
"""

import hashlib
import io
import json
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from quant_pipeline.errors import Refusal
from quant_pipeline.models.skeleton import load_config, remote_code_is_trusted

FOLDER, INDEX = "images", "index.json"
QUESTION = "Describe this image."
# These options turn off image tiling. Each processor has one of them and ignores the others.
ONE_TILE = {"do_image_splitting": False, "crop_to_patches": False, "do_pan_and_scan": False}
# Ways to make an image take fewer tokens, starting with the most faithful. Each is a set of
# processor options and a limit on the longest side.
REDUCTIONS: tuple[tuple[dict[str, bool], int | None], ...] = (
    ({}, None),
    (ONE_TILE, None),
    (ONE_TILE, 448),
    (ONE_TILE, 224),
)


@dataclass(frozen=True)
class Illustrated:
    """Rendered chats, with a placeholder in the text for each image file."""

    text: str
    files: tuple[bytes, ...]
    # An index into REDUCTIONS.
    reduction: int = 0


class Processor:
    def __init__(self, source: Path) -> None:
        from transformers import AutoProcessor

        try:
            self.inner = AutoProcessor.from_pretrained(
                source, trust_remote_code=remote_code_is_trusted()
            )
            self.image_token: int = load_config(source).image_token_id
            self._options = self.inner.image_processor.valid_kwargs.__annotations__
        except (OSError, ValueError, ImportError, AttributeError) as error:
            raise Refusal(
                "The data set has images, but the model's processor can't be loaded: "
                f"{' '.join(str(error).split())[:300]}",
                "Save the processor beside the weights, and install any library that it names.",
            ) from error

    def render(
        self, messages: list[dict[str, Any]], add_generation_prompt: bool = False, **variables: Any
    ) -> str:
        """Apply the chat template. A message's content is a list of `text` and `image` parts."""
        template = self.inner if self.inner.chat_template else self.inner.tokenizer
        return str(
            template.apply_chat_template(
                messages, tokenize=False, add_generation_prompt=add_generation_prompt, **variables
            )
        )

    def __call__(self, chats: Illustrated) -> dict[str, Any]:
        """Return the model's inputs, as a batch of one."""
        switches, side = REDUCTIONS[chats.reduction]
        options = {key: value for key, value in switches.items() if key in self._options}
        images = [open_image(file, side) for file in chats.files]
        return dict(
            self.inner(
                text=[chats.text],
                images=[images],
                add_special_tokens=False,
                return_tensors="pt",
                **options,
            )
        )


def open_image(file: bytes, longest_side: int | None = None) -> Any:
    from PIL import Image, ImageOps

    image = ImageOps.exif_transpose(Image.open(io.BytesIO(file))).convert("RGB")
    if longest_side:
        image.thumbnail((longest_side, longest_side))
    return image


def save_images(folder: Path, sequences: Sequence[tuple[Tensor, Illustrated]]) -> None:
    (folder / FOLDER).mkdir()
    index = {}
    for tokens, chats in sequences:
        names = [hashlib.sha256(file).hexdigest() for file in chats.files]
        for name, file in zip(names, chats.files, strict=True):
            (folder / FOLDER / name).write_bytes(file)
        index[sequence_key(tokens)] = {
            "text": chats.text,
            "files": names,
            "reduction": chats.reduction,
        }
    (folder / FOLDER / INDEX).write_text(json.dumps(index))


def load_images(source: Path, dataset: Path) -> "Images | None":
    return Images(source, dataset) if (dataset / FOLDER).is_dir() else None


class Images:
    def __init__(self, source: Path, dataset: Path) -> None:
        self.source, self.dataset = source, dataset
        self._index = json.loads((dataset / FOLDER / INDEX).read_text())
        self._processor: Processor | None = Processor(source)

    def __getstate__(self) -> dict[str, Any]:
        """A processor can't be pickled, so each rank loads its own when it first needs it."""
        return vars(self) | {"_processor": None}

    @property
    def processor(self) -> Processor:
        self._processor = self._processor or Processor(self.source)
        return self._processor

    def __contains__(self, tokens: Tensor) -> bool:
        return sequence_key(tokens) in self._index

    def chats(self, tokens: Tensor) -> Illustrated:
        entry = self._index[sequence_key(tokens)]
        files = tuple((self.dataset / FOLDER / name).read_bytes() for name in entry["files"])
        return Illustrated(entry["text"], files, entry["reduction"])

    def inputs(self, tokens: Tensor, device: torch.device, dtype: torch.dtype) -> dict[str, Any]:
        """Return a sequence's model inputs other than `input_ids`, truncated to its length.

        Truncation only ever removes text, because a sequence ends after its last image.
        """
        whole = self.processor(self.chats(tokens))
        shape = whole.pop("input_ids").shape
        return {
            name: on_device(
                value[:, : len(tokens)] if value.shape == shape else value, device, dtype
            )
            for name, value in whole.items()
        }

    def question(self, tokens: Tensor) -> Illustrated:
        """Build a prompt that asks about a sequence's first image."""
        parts = [{"type": "image"}, {"type": "text", "text": QUESTION}]
        text = self.processor.render([{"role": "user", "content": parts}], True)
        chats = self.chats(tokens)
        return Illustrated(text, chats.files[:1], chats.reduction)

    def masked(self, tokens: Tensor) -> Tensor:
        return tokens.masked_fill(tokens == self.processor.image_token, -1)

    def text_only(self, tokens: Tensor) -> Tensor:
        """Remove the image tokens and repack the rest, which may give fewer sequences."""
        text = tokens[tokens != self.processor.image_token]
        length = min(len(text), tokens.shape[1])
        return text[: len(text) - len(text) % length].view(-1, length)


def on_device(tensor: Tensor, device: torch.device, dtype: torch.dtype) -> Tensor:
    return tensor.to(device, dtype if tensor.is_floating_point() else None)


def sequence_key(tokens: Tensor) -> str:
    return hashlib.sha256(tokens.long().cpu().numpy().tobytes()).hexdigest()
