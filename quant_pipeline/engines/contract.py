"""The shape of an engine's contract. Every entry names the source that it was read in."""

from collections.abc import Callable, Iterable, Mapping, Sequence, Set
from dataclasses import dataclass, field

from quant_pipeline.checkpoint.config import Config
from quant_pipeline.checkpoint.names import experts_name
from quant_pipeline.engines.architectures import Models, any_model
from quant_pipeline.engines.mix import Mix, weights_of
from quant_pipeline.engines.model_classes import ModelClass, no_class
from quant_pipeline.formats import FORMATS, SOURCE, Format
from quant_pipeline.formats.scheme import WEIGHTS, Quantizer, Scheme

COMPRESSED_TENSORS = "compressed-tensors"
MODELOPT = "modelopt"
# `quant_method: fp8`, which `check` reads and nothing here writes.
PLAIN_FP8 = "fp8"
BUILT_UNQUANTIZED = "builds this layer unquantized, whatever the config says"

# Whether a list of patterns from a quantization config covers a module's name.
Matcher = Callable[[str, Sequence[str]], bool]


@dataclass(frozen=True)
class Serves:
    """The engine reads a format. GPUs are compute capabilities; None sets no limit."""

    source: str
    lowest_gpu: float | None = None
    highest_gpu: float | None = None
    # Below this capability the weights are served, but activations are left unquantized.
    activations_from: float | None = None
    # What the source left open, if anything. It follows the engine's name.
    doubt: str = ""
    # What a matrix's rows and columns must be multiples of on each rank, and an expert's.
    multiple: int = 1
    expert_multiple: int = 1
    # The only group size that its kernel takes.
    group: int | None = None
    needs_bfloat16: bool = False

    def multiple_for(self, linear: str) -> int:
        return self.expert_multiple if experts_name(linear) else self.multiple


@dataclass(frozen=True)
class Rejects:
    """The engine refuses something, or misreads it. `reason` follows the engine's name."""

    reason: str
    source: str


@dataclass(frozen=True)
class MixLimit:
    """Schemes that the engine reads in general, but not in these places."""

    applies: Callable[[Mix], bool]
    reason: str
    source: str
    model: Models = any_model
    layouts: tuple[str, ...] = (COMPRESSED_TENSORS, MODELOPT, PLAIN_FP8)


@dataclass(frozen=True)
class ConfigLimit:
    """Quantization configs that the engine rejects or misreads, whatever their tensors."""

    # Takes the config, with its layout as `quant_method`.
    applies: Callable[[Config], bool]
    reason: str
    source: str


@dataclass(frozen=True)
class Exclusion:
    """Linears that the engine's weight mapper can take only in the source dtype."""

    model: Models
    weights: tuple[Quantizer, ...]
    glob: str
    reason: str
    source: str
    inferred: bool = False
    # The engine builds them unquantized even if the config doesn't exclude them.
    always: bool = False
    # Those of `weights` that it loads all the same. We don't write them, and `check` passes them.
    loads: tuple[Quantizer, ...] = ()


@dataclass(frozen=True)
class Placeholder:
    """A float32 scalar that the loader ignores, but whose presence steers the weight mapper."""

    model: Models
    tensor: str
    reason: str
    source: str


@dataclass(frozen=True)
class Alias:
    """Modules that the engine renames, without translating the config's names for them."""

    model: Models
    old: str
    new: str
    source: str


Supported = Mapping[Scheme | Quantizer, Serves | Rejects]


@dataclass(frozen=True)
class Contract:
    name: str
    # The version whose source was read.
    version: str
    # The architectures whose classes were read whole, loaders included.
    studied: Models
    # Layouts in order of preference, each with what is known of each scheme in it. A quantizer
    # stands for those weights with any inputs. A scheme that is absent is unknown: it is never
    # chosen, and `check` reports it as unchecked.
    schemes: Mapping[str, Supported]
    # For each layout, whether two or more kinds of weights can share a checkpoint.
    mixes: Mapping[str, Callable[[Set[Quantizer]], bool]]
    mixes_source: str
    excludes: Mapping[str, Matcher]
    excludes_source: str
    rotation: Serves | Rejects
    cache: Serves | Rejects
    # What is generated from the engine's class for a model.
    model_class: Callable[[Config], ModelClass] = no_class
    # In place of `cache`, for some models.
    model_caches: tuple[tuple[Models, Serves], ...] = ()
    # Like `schemes`, for the layouts that are never written.
    foreign_schemes: Mapping[str, Supported] = field(default_factory=dict)
    config_limits: tuple[ConfigLimit, ...] = ()
    # Whether it loads a stored head although the config ties the head to the embeddings.
    unties_a_stored_head: bool = False
    # Whether projections that share an input are loaded as one matrix.
    fuses: bool = True
    asserts_one_input_scale: bool = False
    shards: bool = True
    # By layout: "head" and "router", if they are built unquantized even when not excluded.
    never_quantizes: Mapping[str, tuple[str, ...]] = field(default_factory=dict)
    # By layout and weights: the config's dtypes that it fails in.
    failing_dtypes: Mapping[tuple[str, Quantizer], tuple[str, ...]] = field(default_factory=dict)
    # The weights with which a rotated linear may have a bias; None is all.
    rotates_with_bias: tuple[Quantizer, ...] | None = None
    # The last parts of the names of linears whose inputs it fails to rotate.
    cannot_rotate: tuple[str, ...] = ()
    # Whether ModelOpt's `pre_quant_scale` is applied. On fused projections it never is.
    reads_pre_quant_scale: bool = False
    int4_groups: tuple[int, ...] = (32, 64, 128)
    mix_limits: tuple[MixLimit, ...] = ()
    exclusions: tuple[Exclusion, ...] = ()
    placeholders: tuple[Placeholder, ...] = ()
    aliases: tuple[Alias, ...] = ()
    # Contracts for the releases before a version, oldest first.
    before: Mapping[str, "Contract"] = field(default_factory=dict)

    def support(self, layout: str, scheme: Scheme) -> Serves | Rejects | None:
        table = self.schemes.get(layout) or self.foreign_schemes.get(layout, {})
        exact = (table[key] for key in table if isinstance(key, Scheme) and key.is_like(scheme))
        return next(exact, table.get(scheme.weights.kind))


def only_methods(methods: str, source: str) -> ConfigLimit:
    """`methods` are the values of `quant_method` that the engine has a loader for."""
    return ConfigLimit(
        lambda config: config["quant_method"] not in methods.split(),
        "has no loader of its own for this quant_method",
        source,
    )


def only_dynamic_blocks(source: str) -> ConfigLimit:
    return ConfigLimit(
        lambda config: (
            config["quant_method"] == PLAIN_FP8
            and bool(config.get("weight_block_size"))
            and config.get("activation_scheme") == "static"
        ),
        "takes FP8 blocks only with dynamic input scales",
        source,
    )


def experts_in(weights: Quantizer) -> Callable[[Mix], bool]:
    return lambda mix: weights in weights_of(mix.experts)


def has_zero_points(scheme: Scheme | None) -> bool:
    return scheme is not None and not scheme.weights.symmetric


def no_zero_points_in_w4a8(source: str) -> MixLimit:
    return MixLimit(
        lambda mix: any(has_zero_points(one) and one.inputs for one in mix.schemes),
        "takes int4 weights with FP8 inputs only without zero points",
        source,
    )


def no_group_act_order(source: str) -> ConfigLimit:
    """compressed-tensors' own parser raises on these values, in each engine that uses it."""

    def applies(config: Config) -> bool:
        groups = config.get("config_groups")
        orders = (
            group["weights"].get("actorder")
            for group in (groups.values() if isinstance(groups, dict) else ())
            if isinstance(group, dict) and isinstance(group.get("weights"), dict)
        )
        removed = any(str(order).lower() in ("group", "dynamic", "true") for order in orders)
        return config["quant_method"] == COMPRESSED_TENSORS and removed

    return ConfigLimit(applies, "no longer reads groups that follow an activation order", source)


def heads_other_than(*weights: Quantizer) -> Callable[[Mix], bool]:
    return lambda mix: mix.head is not None and mix.head.weights.kind not in weights


def built_unquantized(glob: str, source: str, model: Models = any_model) -> Exclusion:
    return Exclusion(model, WEIGHTS, glob, BUILT_UNQUANTIZED, source, always=True)


def scheme_in(layout: str, format: Scheme) -> Scheme:
    """What a format is in a layout."""
    in_modelopt = isinstance(format, Format) and layout == MODELOPT and format.in_modelopt
    return in_modelopt or format


def with_other_inputs(layout: str, formats: Iterable[str]) -> Format | None:
    """One of these formats whose inputs the layout rounds otherwise than it says, if any."""
    known = (FORMATS[name] for name in sorted({*formats} - {SOURCE}))
    return next((one for one in known if scheme_in(layout, one).inputs != one.inputs), None)
