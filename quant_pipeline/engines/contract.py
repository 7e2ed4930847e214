"""The types that describe an engine's contract: which checkpoints it loads correctly.

Every entry has a `source`, which cites the file of the engine in which we read that behaviour.
"""

import re
from collections.abc import Callable, Iterable, Mapping, Sequence, Set
from dataclasses import dataclass, field

from quant_pipeline.checkpoint.config import Config, text_config
from quant_pipeline.checkpoint.integer_config import (
    AUTO_ROUND,
    AWQ,
    GPTQ,
    IntegerConfig,
    IntegerWeights,
)
from quant_pipeline.checkpoint.names import experts_name
from quant_pipeline.engines.architectures import Models, any_model, no_model
from quant_pipeline.engines.mix import Mix, weights_of
from quant_pipeline.engines.model_classes import ModelClass, no_class
from quant_pipeline.formats import FORMATS, SOURCE, Format
from quant_pipeline.formats.scheme import WEIGHTS, Quantizer, Scheme

COMPRESSED_TENSORS = "compressed-tensors"
MODELOPT = "modelopt"
# The layouts in which DeepSeek and OpenAI publish, named after their `quant_method`.
PLAIN_FP8, PLAIN_MXFP4 = "fp8", "mxfp4"
BUILT_UNQUANTIZED = "builds this layer unquantized, whatever the config says"

# A function that says whether an exclusion list in a quantization config matches a module name.
Matcher = Callable[[str, Sequence[str]], bool]


@dataclass(frozen=True)
class Serves:
    """The engine supports a scheme.

    GPU limits are compute capabilities, and None means no limit.
    """

    source: str
    lowest_gpu: float | None = None
    highest_gpu: float | None = None
    # Below this compute capability the engine falls back to weight-only quantization.
    activations_from: float | None = None
    # Anything that the engine's source left uncertain, as a phrase to follow the engine's name.
    doubt: str = ""
    # On each tensor-parallel rank, the rows and columns of a weight must be multiples of this
    # number. Routed experts use `expert_multiple` instead.
    multiple: int = 1
    expert_multiple: int = 1
    # A further limit on the columns of a weight that is not a routed expert's.
    input_multiple: int = 1
    # The group size that the kernel requires, if it supports only one.
    group: int | None = None
    needs_bfloat16: bool = False
    # Whether a matrix that no rank shares may end in a partial block of rows.
    partial_blocks: bool = False

    def multiple_for(self, linear: str) -> int:
        return self.expert_multiple if experts_name(linear) else self.multiple


@dataclass(frozen=True)
class Rejects:
    """The engine refuses or misreads a feature. `reason` is a phrase to follow its name."""

    reason: str
    source: str


@dataclass(frozen=True)
class MixLimit:
    """A scheme that the engine supports in general, but not in some layers or combinations."""

    applies: Callable[[Mix], bool]
    reason: str
    source: str
    model: Models = any_model
    layouts: tuple[str, ...] = (COMPRESSED_TENSORS, MODELOPT, PLAIN_FP8)
    # The compute capabilities on which the limit holds, if not on all. Without --gpu it is applied.
    gpus: tuple[float, ...] = ()
    # True if some revisions may not have the limit. We keep to it, and `check` only warns.
    inferred: bool = False
    # A tensor that lifts the limit if every quantized layer has it, as another tool's may.
    unless_stored: str = ""


@dataclass(frozen=True)
class ConfigLimit:
    """A quantization config that the engine rejects or misreads, whatever the tensors hold."""

    # This receives the quantization config, with `quant_method` set to the name of its layout.
    applies: Callable[[Config], bool]
    reason: str
    source: str


@dataclass(frozen=True)
class Exclusion:
    """Linear layers that must not be quantized to any of `weights`, or the engine fails."""

    model: Models
    weights: tuple[Quantizer, ...]
    glob: str
    reason: str
    source: str
    inferred: bool = False
    # True if the engine builds these layers unquantized even when the config doesn't exclude them.
    always: bool = False
    # The members of `weights` that the engine does load, as their publishers store them. `check`
    # accepts them, but these layers are exported in them only in the fp8 layout.
    loads: tuple[Quantizer, ...] = ()
    # True if the engine fails only when there are more tensor-parallel ranks than KV heads.
    if_kv_replicated: bool = False


@dataclass(frozen=True)
class Placeholder:
    """A float32 scalar whose value is ignored, but whose presence steers the weight mapper."""

    model: Models
    tensor: str
    reason: str
    source: str


@dataclass(frozen=True)
class Alias:
    """A renaming that the engine applies to modules, but not to the names in the config.

    `old` is a regular expression. A model's renamings apply one after another.
    """

    model: Models
    old: str
    new: str
    source: str
    layouts: tuple[str, ...] = (COMPRESSED_TENSORS, MODELOPT, PLAIN_FP8)
    # True if the engine finds some layers without it. We list the name, but `check` doesn't ask to.
    optional: bool = False


@dataclass(frozen=True)
class MtpLayer:
    """An MTP layer, numbered after the decoder's last, that the engine builds under another name.

    The engine looks that name up in the quantization config.
    """

    name: str
    source: str
    # The layouts and weights with which the engine builds the layer unquantized regardless.
    unquantized_with: tuple[tuple[str, Quantizer], ...] = ()
    # For some models, the layer's name in the checkpoint that the engine does translate.
    translated: tuple[tuple[Models, str], ...] = ()


Supported = Mapping[Scheme | Quantizer, Serves | Rejects]


@dataclass(frozen=True)
class Contract:
    """What one version of an engine can load, as read from its source."""

    name: str
    # The version of the engine whose source we read.
    version: str
    # The architectures whose model classes we read in full, including their weight loaders.
    studied: Models
    # The support for each scheme in each layout, with the preferred layout first. A Quantizer as a
    # key covers those weights with any activation quantization. A scheme that is not listed is
    # unknown: it is never exported, and `check` reports it as unchecked.
    schemes: Mapping[str, Supported]
    # For each layout, whether a given set of weight quantizers can share one checkpoint.
    mixes: Mapping[str, Callable[[Set[Quantizer]], bool]]
    mixes_source: str
    excludes: Mapping[str, Matcher]
    excludes_source: str
    rotation: Serves | Rejects
    kv_cache: Serves | Rejects
    # Looks up the layers that the engine's class builds for a model, in a generated table.
    model_class: Callable[[Config], ModelClass] = no_class
    # KV cache support that overrides `kv_cache` for particular models.
    model_kv_caches: tuple[tuple[Models, Serves | Rejects], ...] = ()
    # The same as `schemes`, for the other layouts that `check` reads.
    foreign_schemes: Mapping[str, Supported] = field(default_factory=dict)
    # Those of them that are exported, but only for a mix that no layout in `schemes` can serve.
    fallback_layouts: tuple[str, ...] = ()
    config_limits: tuple[ConfigLimit, ...] = ()
    # Whether the engine loads a stored lm_head even if the config ties it to the embeddings.
    unties_a_stored_head: bool = False
    # Whether it takes FP8's block size from the config group that has `Linear` among its targets.
    block_size_from_linear: bool = False
    # Whether projections that share an input are loaded as one matrix.
    fuses: bool = True
    asserts_one_input_scale: bool = False
    shards: bool = True
    # For each layout, which of "head" and "router" are built unquantized even when not excluded.
    never_quantizes: Mapping[str, tuple[str, ...]] = field(default_factory=dict)
    # For each layout and weight quantizer, the config dtypes in which the forward pass fails.
    failing_dtypes: Mapping[tuple[str, Quantizer], tuple[str, ...]] = field(default_factory=dict)
    # The weight quantizers with which a rotated layer may have a bias. None allows all of them.
    rotates_with_bias: tuple[Quantizer, ...] | None = None
    # The name suffixes of the linear layers whose activations the engine fails to rotate.
    cannot_rotate: tuple[str, ...] = ()
    # Whether ModelOpt's `pre_quant_scale` is applied. On fused projections it never is.
    reads_pre_quant_scale: bool = False
    int4_groups: tuple[int, ...] = (32, 64, 128)
    mix_limits: tuple[MixLimit, ...] = ()
    exclusions: tuple[Exclusion, ...] = ()
    placeholders: tuple[Placeholder, ...] = ()
    aliases: tuple[Alias, ...] = ()
    mtp_layer: MtpLayer | None = None
    # Where all of a checkpoint's weights are of one kind, these may override `excludes`.
    uniform_excludes: Mapping[tuple[str, Quantizer], Matcher] = field(default_factory=dict)
    # The models whose config the engine reads only with the model's own code.
    needs_remote_code: Models = no_model
    # The models whose shared experts the engine may load as more routed experts.
    fuses_shared_experts: Models = no_model
    # A fused group whose per-tensor scales must have no axes. The engine keeps only the first's.
    shares_scalar_scales: tuple[str, ...] = ()
    # Contracts for older versions, oldest first. Each applies to the versions below its key.
    before: Mapping[str, "Contract"] = field(default_factory=dict)

    def matcher(self, layout: str, schemes: Iterable[Scheme]) -> Matcher | None:
        """Return how the engine matches exclusions in a checkpoint, if it reads the layout."""
        weights = weights_of(schemes)
        uniform = self.uniform_excludes.get((layout, weights.pop())) if len(weights) == 1 else None
        return uniform or self.excludes.get(layout)

    def kv_cache_for(self, config: Config) -> Serves | Rejects:
        """Look up the engine's support for an FP8 KV cache in this model."""
        overrides = (support for models, support in self.model_kv_caches if models(config))
        return next(overrides, self.kv_cache)

    def exclusions_for(self, config: Config, tp: int = 1) -> list[Exclusion]:
        is_replicated = tp > (text_config(config).get("num_key_value_heads") or tp)
        return [
            exclusion
            for exclusion in self.exclusions
            if exclusion.model(config) and (is_replicated or not exclusion.if_kv_replicated)
        ]

    def support(self, layout: str, scheme: Scheme) -> Serves | Rejects | None:
        """Look up a scheme in a layout, by exact match and then by its weights. None is unknown."""
        table = self.schemes.get(layout) or self.foreign_schemes.get(layout, {})
        exact = (table[key] for key in table if isinstance(key, Scheme) and key.is_like(scheme))
        return next(exact, table.get(scheme.weights.kind))


def only_methods(methods: str, source: str) -> ConfigLimit:
    """Reject any `quant_method` that is not in the whitespace-separated list `methods`."""
    return ConfigLimit(
        lambda config: config["quant_method"] not in methods.split(),
        "has no built-in loader for this quant_method",
        source,
    )


def only_dynamic_blocks(source: str) -> ConfigLimit:
    return ConfigLimit(
        lambda config: (
            config["quant_method"] == PLAIN_FP8
            and bool(config.get("weight_block_size"))
            and config.get("activation_scheme") == "static"
        ),
        "supports block FP8 only with dynamic input scales",
        source,
    )


def integer_limit(
    method: str, fails: Callable[[IntegerWeights], object], reason: str, source: str
) -> ConfigLimit:
    """Reject a config of GPTQ or AWQ if its default, or any per-layer rule, `fails`."""

    def applies(config: Config) -> bool:
        try:
            return config["quant_method"] == method and any(
                map(fails, IntegerConfig(config).all_weights())
            )
        except (AttributeError, KeyError, TypeError, ValueError, re.error):
            return False  # Another rule reports a config that doesn't follow its schema.

    return ConfigLimit(applies, reason, source)


def marlin_limits(gptq: str, awq: str, auto_round: str) -> tuple[ConfigLimit, ...]:
    """Return the limits that vLLM and SGLang share, each with its layout's source."""
    keys = ("bits", "group_size", "desc_act", "sym")
    packings = ("auto_gptq", "auto_awq", "llm_compressor", "fp8")
    return (
        ConfigLimit(
            lambda config: config["quant_method"] == GPTQ and not config.keys() >= {*keys},
            f"requires the keys {', '.join(keys)}",
            gptq,
        ),
        integer_limit(
            GPTQ,
            lambda weights: weights.unreadable or not weights.symmetric,
            "reads GPTQ's layout only with symmetric weights of 4 or 8 bits, in its plain packing",
            gptq,
        ),
        integer_limit(
            AWQ,
            lambda weights: weights.unreadable,
            "reads neither these bits nor a packing other than GEMM in AWQ's layout",
            awq,
        ),
        ConfigLimit(
            lambda config: (
                config["quant_method"] == AUTO_ROUND
                and config.get("packing_format")
                not in (None, *map("auto_round:{}".format, packings))
            ),
            "does not read this packing_format",
            auto_round,
        ),
    )


def experts_in(weights: Quantizer) -> Callable[[Mix], bool]:
    return lambda mix: weights in weights_of(mix.experts)


def has_zero_points(scheme: Scheme | None) -> bool:
    return scheme is not None and not scheme.weights.symmetric


def no_zero_points_in_w4a8(source: str) -> MixLimit:
    return MixLimit(
        lambda mix: any(has_zero_points(s) and s.inputs for s in mix.schemes),
        "does not support zero points in int4 weights with FP8 activations",
        source,
    )


def no_group_act_order(source: str) -> ConfigLimit:
    """Reject act order with `g_idx`, on which compressed-tensors' config parser raises."""

    def applies(config: Config) -> bool:
        groups = config.get("config_groups")
        orders = (
            group["weights"].get("actorder")
            for group in (groups.values() if isinstance(groups, dict) else ())
            if isinstance(group, dict) and isinstance(group.get("weights"), dict)
        )
        removed = any(str(order).lower() in ("group", "dynamic", "true") for order in orders)
        return config["quant_method"] == COMPRESSED_TENSORS and removed

    return ConfigLimit(applies, "no longer supports act order with reordered groups", source)


def heads_other_than(*weights: Quantizer) -> Callable[[Mix], bool]:
    """Return a predicate for mixes whose lm_head is quantized to anything but these weights."""
    return lambda mix: mix.head is not None and mix.head.weights.kind not in weights


def built_unquantized(glob: str, source: str, model: Models = any_model) -> Exclusion:
    return Exclusion(model, WEIGHTS, glob, BUILT_UNQUANTIZED, source, always=True)


def scheme_in(layout: str, format: Scheme) -> Scheme:
    """Return the scheme that a format is stored as in a layout, which may differ in ModelOpt's."""
    in_modelopt = isinstance(format, Format) and layout == MODELOPT and format.in_modelopt
    return in_modelopt or format


def with_other_inputs(layout: str, formats: Iterable[str]) -> Format | None:
    """Return the first of `formats` whose activation quantization this layout changes."""
    known = (FORMATS[name] for name in sorted({*formats} - {SOURCE}))
    return next(
        (format for format in known if scheme_in(layout, format).inputs != format.inputs), None
    )
