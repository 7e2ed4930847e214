"""A checkpoint as its headers and configs describe it, wherever it is stored."""

import re
from collections import defaultdict
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from types import ModuleType
from typing import Any

from quant_pipeline.checkpoint.config import text_config
from quant_pipeline.checkpoint.files import (
    TensorInfo,
    merged,
    read_config,
    read_object,
    read_shards,
)
from quant_pipeline.checkpoint.integer_config import AUTO_ROUND, AWQ, GPTQ, INTEGER_METHODS
from quant_pipeline.checkpoint.names import decoder_layer, experts_name, fused_name
from quant_pipeline.checkpoint.source_files import ModelFiles, local_files
from quant_pipeline.engines.contract import COMPRESSED_TENSORS, MODELOPT, PLAIN_FP8, PLAIN_MXFP4
from quant_pipeline.formats.scheme import Scheme
from quant_pipeline.inspector.layouts import awq, compressed_tensors, fp8, gptq, modelopt, mxfp4
from quant_pipeline.inspector.layouts.declaration import (
    FLOATS,
    PACKED_CODES,
    WEIGHT_SCALES,
    Declaration,
    Expected,
)

LAYOUTS: dict[str, ModuleType] = {
    COMPRESSED_TENSORS: compressed_tensors,
    MODELOPT: modelopt,
    PLAIN_FP8: fp8,
    PLAIN_MXFP4: mxfp4,
    GPTQ: gptq,
    AWQ: awq,
    # Its config says whether the tensors are in GPTQ's layout or in AWQ's.
    AUTO_ROUND: gptq,
}

# Matches 2-D weights that are not linear layers: embeddings, and the matrices of transforms.
_NOT_LINEAR = re.compile(r"embed(?!_out)[^.]*$|\b(wte|wpe)$|\.\w+_(in|out)put$")
# A quantization config uses the module names that its writer had in memory, which can differ from
# the tensor names in the files. These substitutions mirror how loaders translate them.
_RENAMINGS = (
    (r"^language_model\.model\.", "model.language_model."),
    (r"^(language_model\.model|model\.language_model)\.", "model."),
    (r"^language_model\.lm_head", "lm_head"),
    (r"^(visual|vision_tower|multi_modal_projector)\.", r"model.\1."),
    (r"^(?:model\.)?vision_tower\.vision_model\.", "model.vision_tower."),
    (r"\.block_sparse_moe\.", ".mlp."),
)


class UnreadableConfig(Exception):
    """The quantization config claims a layout, but doesn't follow its schema."""


@dataclass(frozen=True)
class StoredLinear:
    name: str
    # The layer's tensors, keyed by the last part of their names, such as `weight_scale`.
    tensors: dict[str, TensorInfo]
    # The scheme that the config assigns to this layer, ignoring the exclusion list.
    scheme: Scheme | None

    @property
    def codes(self) -> TensorInfo | None:
        return next(filter(None, map(self.tensors.get, (*PACKED_CODES, "weight"))), None)

    @property
    def is_quantized(self) -> bool:
        plain = "weight" in self.tensors and self.tensors["weight"].dtype in FLOATS
        return not plain or any(leaf in self.tensors for leaf in WEIGHT_SCALES)

    @property
    def is_known(self) -> bool:
        """Whether this is a quantized matrix in a scheme that the checks understand."""
        is_matrix = self.codes is not None and len(self.codes.shape) == 2
        return self.is_quantized and is_matrix and bool(self.scheme and self.scheme.is_known)


class StoredCheckpoint:
    def __init__(
        self,
        folder: Path,
        headers: dict[str, TensorInfo] | None = None,
        files: ModelFiles | None = None,
        remote: Path | None = None,
    ) -> None:
        """`folder` holds the small files, and the weights too unless `remote` is given."""
        self.folder = folder
        self.config = read_config(folder)
        self.files = files or local_files(folder)
        self._weights_folder = remote or folder
        self.headers = merged(self.files.found, self.shards) if headers is None else headers
        if self.method == PLAIN_MXFP4:
            self.headers = mxfp4.by_expert(self.headers)

    def part(self, headers: dict[str, TensorInfo]) -> "StoredCheckpoint":
        """Return a checkpoint with the same configs, but only these tensors."""
        part = StoredCheckpoint(self.folder, headers, self.files)
        part.declared = self.declared
        return part

    @cached_property
    def shards(self) -> dict[str, dict[str, TensorInfo]]:
        return read_shards(self._weights_folder, self.files.found)

    @cached_property
    def inline_config(self) -> Any:
        keys = ("quantization_config", "compression_config")
        parts = (self.config, text_config(self.config))
        return next((part[key] for part in parts for key in keys if part.get(key)), None)

    @cached_property
    def modelopt_config(self) -> dict[str, Any] | None:
        file = self.folder / modelopt.CONFIG_FILE
        return read_object(file) if file.is_file() else None

    @property
    def method(self) -> str | None:
        """The checkpoint's layout, another `quant_method`, or None if it is not quantized."""
        inline = self.inline_config
        named = str(inline.get("quant_method") or "") if isinstance(inline, dict) else ""
        if named.startswith(MODELOPT) or (not named and self.modelopt_config):
            return MODELOPT
        return named.replace("compressed_tensors", COMPRESSED_TENSORS) or (inline and "unnamed")

    @cached_property
    def declared(self) -> Declaration:
        """The parsed quantization config. Use this only if `method` is one of LAYOUTS."""
        try:
            if self.method == MODELOPT:
                return modelopt.declare(*filter(None, (self.modelopt_config, self.inline_config)))
            if self.method == PLAIN_MXFP4:
                return mxfp4.declare(self.inline_config)
            if self.method == PLAIN_FP8:
                leaves = {name.rpartition(".")[2] for name in self.headers}
                return fp8.declare(self.inline_config, leaves)
            if self.method in INTEGER_METHODS:
                packed = {name for name, tensors in self.modules.items() if "qweight" in tensors}
                return gptq.declare(self.inline_config, packed)
            return compressed_tensors.declare(self.inline_config)
        except (AttributeError, KeyError, TypeError, ValueError, re.error) as error:
            raise UnreadableConfig(f"{type(error).__name__}: {error}") from error

    @property
    def layout(self) -> ModuleType:
        return LAYOUTS[self.declared.layout]

    @cached_property
    def modules(self) -> dict[str, dict[str, TensorInfo]]:
        modules: dict[str, dict[str, TensorInfo]] = defaultdict(dict)
        for name in sorted(self.headers, key=natural_order):
            module, _, leaf = name.rpartition(".")
            modules[module][leaf] = self.headers[name]
        return dict(modules)

    @cached_property
    def linears(self) -> dict[str, StoredLinear]:
        """Every module that holds a weight matrix or weight scales, by name."""
        linears = {}
        for name, tensors in self.modules.items():
            has_scales = {*PACKED_CODES, *WEIGHT_SCALES} & tensors.keys()
            has_matrix = "weight" in tensors and len(tensors["weight"].shape) == 2
            if not _NOT_LINEAR.search(name) and (has_scales or has_matrix):
                scheme = self.declared.scheme_for(other_names(name))
                linears[name] = StoredLinear(name, tensors, scheme)
            elif has_scales:
                linears[name] = StoredLinear(name, tensors, Scheme("a quantized embedding"))
        return linears

    @cached_property
    def unreadable(self) -> dict[str, str]:
        """The modules and tensors that are quantized in an unknown way, with descriptions."""
        found = {
            name: "codes of that shape" if linear.scheme.is_known else linear.scheme.name
            for name, linear in self.linears.items()
            if linear.is_quantized and linear.scheme and not linear.is_known
            # Missing codes in a known scheme are reported as an error by `check_tensors`.
            if linear.codes or not linear.scheme.is_known
        }
        for name, info in self.headers.items():
            if ".experts." in name and len(info.shape) > 2 and info.dtype not in FLOATS:
                found[name] = "experts quantized as one stacked tensor"
        return found

    @cached_property
    def known(self) -> dict[str, tuple[StoredLinear, Scheme]]:
        """The quantized linear layers whose schemes the checks understand."""
        return {
            name: (linear, linear.scheme)
            for name, linear in self.linears.items()
            if linear.is_known and linear.scheme
        }

    @cached_property
    def quantized_head(self) -> str | None:
        heads = (name for name in self.known if name.endswith(("lm_head", "embed_out")))
        return next((name for name in heads if not decoder_layer(name)), None)

    @cached_property
    def names_by_layer(self) -> dict[int, list[str]]:
        """The names of the linear layers in each decoder layer, by its index."""
        names = defaultdict(list)
        for name in self.linears:
            if layer := decoder_layer(name):
                names[layer[1]].append(name)
        return dict(names)

    def is_in_decoder(self, name: str) -> bool:
        """Return whether a name is in a decoder layer. Layers past the last are MTP layers."""
        layer, depth = decoder_layer(name), text_config(self.config).get("num_hidden_layers")
        return layer is not None and not (isinstance(depth, int) and layer[1] >= depth)

    @cached_property
    def decoder_linears(self) -> dict[str, StoredLinear]:
        """The linear layers of the decoder, without those of any MTP layers numbered after it."""
        depth = text_config(self.config).get("num_hidden_layers")
        layers = (names for i, names in self.names_by_layer.items() if not depth or i < depth)
        return {name: self.linears[name] for names in layers for name in names}

    def dimensions(self, name: str) -> tuple[int, int]:
        linear, scheme = self.known[name]
        return self.layout.dimensions(scheme, linear.codes and linear.codes.shape)

    def expected(self, name: str) -> dict[str, Expected]:
        return self.layout.tensors(self.known[name][1], *self.dimensions(name))


def other_names(linear: str) -> list[str]:
    """Return a linear layer's name, followed by every other name that a config may use for it."""
    names = [linear, *filter(None, (fused_name(linear), experts_name(linear)))]
    renamed = [re.sub(old, new, name) for old, new in _RENAMINGS for name in names]
    return list(dict.fromkeys(names + renamed))


def natural_order(name: str) -> list[str]:
    """Return a sort key that puts layer 2 before layer 10."""
    return [part.zfill(8) if part.isdigit() else part for part in name.split(".")]
