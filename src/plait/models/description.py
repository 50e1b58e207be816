"""A checkpoint, understood: the model's facts, and its graphs."""

from collections.abc import Collection, Mapping, Sequence
from copy import copy
from dataclasses import replace
from functools import cached_property
from types import MappingProxyType
from typing import TYPE_CHECKING, Any, get_args

from plait.adapter import Changes
from plait.errors import FileError, InputError, UnsupportedError
from plait.formats.checkpoint import Checkpoint
from plait.formats.settings import Settings
from plait.graph.graph import Graph
from plait.graph.state import Paged
from plait.models import keys
from plait.models.adapting import Rewrite, Sites
from plait.models.drafters import drafter_architecture
from plait.models.families import FAMILIES
from plait.models.family import LongRope, Parts
from plait.models.fingerprint import fingerprint
from plait.models.head import Head
from plait.models.hf.translate import translate
from plait.models.scaled import Scaling
from plait.models.trunk import Hidden, Trunk
from plait.models.weights import Recode, Weights

if TYPE_CHECKING:
    from plait.models.decision import Decision

# Keys that converters write, which change nothing that is computed here.
_HARMLESS = (
    "vocab_size",
    "tensor_data_layout",
    "rope.scaling.finetuned",
    # These are read by the kinds of scaling that use them, and mean nothing under another.
    *("rope.scaling.factor", "rope.scale_linear", "rope.scaling.original_context_length"),
    *(f"rope.scaling.yarn_{name}" for name in ("attn_factor", "ext_factor", "beta_fast", "beta_slow", "truncate")),
    "classifier.output_labels",
    "use_parallel_residual",
    # A model whose layers all have experts still gives a dense width.
    "feed_forward_length",
    "attention.layer_norm_epsilon",
    "attention.layer_norm_rms_epsilon",
)
# The other things that come as GGUF files, and how each is used.
_ACCESSORIES = MappingProxyType(
    {
        "adapter": ("a LoRA", "--lora or load_adapter"),
        "controlvector": ("a control vector", "--control-vector or load_adapter"),
        "imatrix": ("an importance matrix", "convert's --imatrix"),
    }
)


class Description:
    """Building one checks every setting and shape, and keeps no matrix."""

    def __init__(self, checkpoint: Checkpoint, recode: Recode | None, overrides: Mapping[str, Any]) -> None:
        if kind := drafter_architecture(checkpoint):
            raise UnsupportedError(f"this is a drafter ({kind}), which cannot run alone: give it as -md or draft=")
        _refuse_accessory(checkpoint)
        self._source = checkpoint
        self.overrides = overrides = {key: value for key, value in overrides.items() if value is not None}
        if checkpoint.kind == "hf":
            checkpoint = translate(checkpoint)
        # As a GGUF file would have it.
        self.checkpoint, self.metadata = checkpoint, checkpoint.metadata
        general = Settings(self.metadata)
        family = general.choice("general.architecture", FAMILIES)
        self.architecture = family.architecture
        if not checkpoint.tensors:
            raise FileError("the file has a vocabulary or settings, but no weights")
        self._settings = settings = own_settings(self.metadata, overrides)
        self._weights = Weights(checkpoint.tensors, recode)

        parts = Parts(settings, self._weights, causal=family.causal)
        drafting = tuple(f"blk.{layer}." for layer in range(parts.layers, parts.blocks))
        # The tensors of the blocks that predict further tokens.
        self.skipped = {name: tensor for name, tensor in checkpoint.tensors.items() if name.startswith(drafting)}
        network = family.build(parts)
        self.pooling = settings.choice("pooling_type", dict(enumerate(keys.POOLINGS)), 0)
        self.decision: Decision | None = None
        if keys.DECISION in settings:
            self.decision = _decision(parts, self.metadata)
            network, self.pooling = replace(network, scorer=self.decision.head.block), "last"
        elif network.scorer:
            self.pooling = "rank"
        elif self.pooling == "rank":
            raise UnsupportedError(f"reranking is not supported for this {self.architecture} model")
        elif self.pooling == "none" and not parts.causal:
            self.pooling = "mean"
        self.trunk = Trunk(parts, network, embedder=self.pooling != "none")
        self._scaling = Scaling(self._weights)
        self._graphs: dict[tuple[Hidden, frozenset[int], bool], Graph] = {}
        self._stretch: LongRope | None = None
        self.head: Head | None = None
        self.max_position = network.positions.rows if network.positions else None
        if keys.MAX_POSITION in settings and not network.positions:
            self.max_position = settings.integer(keys.MAX_POSITION)
        self._refuse_unused()

        self.vocab_size = self.trunk.table.rows
        self.width = parts.width
        self.input_width = parts.width * (1 + network.deepstack)
        self.hidden_width = parts.width * (network.streams if network.hidden_before_norm else 1)
        self.layers = parts.layers
        self.context_length = parts.context_length
        # The size of a context that is given none.
        self.usual_size = (
            min(network.long_rope.length, parts.context_length) if network.long_rope else parts.context_length
        )
        self.causal = parts.causal
        self.generates = self.trunk.generates
        self.multi_axis = network.multi_axis
        self.tag_count = network.tags.rows if network.tags else 0
        if self.decision:
            self.tag_count = max(self.tag_count, self.decision.head.tag_count)
        self.normalize = general.flag(keys.NORMALIZE, True)
        self.max_length = min(general.integer(keys.MAX_LENGTH, self.context_length), self.context_length)
        self.sampling = _sampling(general)
        # The tensors in use, by their GGUF names, after `recode`.
        self.tensors = self._weights.taken

        graph = self.graph("none" if self.trunk.head else "outputs")
        self.states = self.trunk_states = graph.states
        self.labels = graph.outputs["logits"].width if network.scorer else 0

    def _refuse_unused(self) -> None:
        if idle := [key for key in self._settings.unread() if key in self.overrides]:
            raise UnsupportedError(f"overriding {idle[0]} would change nothing, as this model does not use it")
        refuse_unread(self._settings)
        used = self._weights.taken | self.skipped
        idle_tensors = tuple(self.trunk.network.idle)
        if unused := [name for name in self._weights.stored if name not in used and not name.startswith(idle_tensors)]:
            raise UnsupportedError(f"tensor {unused[0]} is no part of the {self.architecture} model that plait runs")

    def graph(
        self, hidden: Hidden = "none", taps: Collection[int] = (), logits: bool = True, adapters: Sequence[Changes] = ()
    ) -> Graph:
        """The outputs are "logits", if the model has a head, "hidden", and "tap.N": layer N's input, for every row.

        Each of `adapters` takes its column of `Step.scales`. A graph with any is not kept, so that they can be freed.
        """
        if hidden not in get_args(Hidden):
            raise InputError(f'hidden must be "none", "outputs" or "all", not {hidden!r}')
        if wrong := [tap for tap in taps if tap not in range(self.layers)]:
            raise InputError(f"cannot tap layer {wrong[0]!r}: the model's layers are 0 to {self.layers - 1}")
        key = (hidden, frozenset(taps), logits)
        if adapters:
            rewrite = Rewrite([self._sites.fit(changes) for changes in adapters])
            graph = self._with_stretch(self.trunk.trace(*key, rewrite.after_layer, self.head)).rewritten(rewrite)
            return self._scaling.apply(graph)
        if key not in self._graphs:
            self._graphs[key] = self._scaling.apply(self._with_stretch(self.trunk.trace(*key, rider=self.head)))
        return self._graphs[key]

    def with_head(self, head: Head) -> "Description":
        """The same model, whose every step also writes the memory of a drafting head. Its logits are the same."""
        other = copy(self)
        other.head, other._graphs = replace(head, drafts=[self._scaling.apply(graph) for graph in head.drafts]), {}
        vars(other).pop("_stretched", None)
        added = {state: None for graph in (other.graph(), *head.drafts) for state in graph.states}
        other.states = tuple(dict.fromkeys(self.trunk_states) | added)
        widest = max((state.window or 0 for state in self.trunk_states if isinstance(state, Paged)), default=0)
        for state in other.states[len(self.trunk_states) :]:
            if not isinstance(state, Paged) or (state.window or 0) > widest:
                raise UnsupportedError("a drafting head cannot have recurrent state, or a wider window than its model")
        return other

    def loadable(self) -> Graph:
        """A graph with every weight that the model and its head need. It is for loading, never for running."""
        graph = self.graph("none" if self.generates or self.labels else "outputs")
        if not self.head:
            return graph
        drafts = self.head.drafts
        outputs = graph.outputs | {f"draft.{number}": draft.outputs["logits"] for number, draft in enumerate(drafts)}
        return Graph(outputs, [effect for part in (graph, *drafts) for effect in part.effects])

    def _with_stretch(self, graph: Graph) -> Graph:
        return graph.substituted(self._stretch.short, self._stretch.long) if self._stretch else graph

    def check_adapter(self, changes: Changes) -> None:
        """Refuse an adapter that was not made for this model."""
        self._sites.fit(changes)

    @cached_property
    def _sites(self) -> Sites:
        graph, streams = Graph(self.graph("outputs").outputs), self.trunk.network.streams
        idle = (name for name in self._weights.stored if name.startswith(tuple(self.trunk.network.idle)))
        return Sites(graph, self.tensors, {*self.skipped, *idle}, self.layers, self.width, streams)

    def for_size(self, size: int) -> "Description":
        """The model as a context of `size` rows runs it. Only LongRoPE depends on that."""
        long_rope = self.trunk.network.long_rope
        return self._stretched if long_rope and size > long_rope.length and not self._stretch else self

    @cached_property
    def _stretched(self) -> "Description":
        other = copy(self)
        other._stretch, other._graphs = self.trunk.network.long_rope, {}
        # Keys that the other factors rotated are of no use here, so saved sequences must tell the two apart.
        other.overrides = {**self.overrides, "rope.factors": "long"}
        vars(other).pop("fingerprint", None)
        return other

    @cached_property
    def fingerprint(self) -> str:
        """A digest of the settings and of every weight, so the first use reads the model's files again."""
        stored = self._weights.stored
        recoded = {name: used.layout.name for name, used in self.tensors.items() if used.layout != stored[name].layout}
        return fingerprint(self._source, self.overrides, recoded)


def _refuse_accessory(checkpoint: Checkpoint) -> None:
    for key in ("general.type", "general.architecture"):
        if isinstance(kind := checkpoint.metadata.get(key), str) and kind in _ACCESSORIES:
            raise FileError(
                "this is {}, not a model: name the model, and give this with {}".format(*_ACCESSORIES[kind])
            )


def _decision(parts: Parts, metadata: Mapping[str, Any]) -> "Decision":
    from plait.models.decision import Decision

    return Decision(parts, metadata)


def refuse_unread(settings: Settings) -> None:
    for key in settings.unread():
        if key in ("expert_count", "expert_used_count"):
            settings.expect(key, 0)
    if unread := [key for key in settings.unread() if key not in _HARMLESS]:
        raise UnsupportedError(f"the setting {settings.label}{unread[0]} is not supported")


def own_settings(metadata: Mapping[str, Any], overrides: Mapping[str, Any] | None = None) -> Settings:
    """A GGUF file's settings for its architecture, without that prefix."""
    prefix = Settings(metadata).text("general.architecture") + "."
    own = {key.removeprefix(prefix): value for key, value in metadata.items() if key.startswith(prefix)}
    return Settings({**own, **(overrides or {})}, prefix)


def _sampling(general: Settings) -> dict[str, float]:
    found: dict[str, float] = {}
    for name, key in keys.SAMPLING.items():
        if key in general:
            whole = name in ("top_k", "repeat_last_n", "mirostat")
            # Rounding undoes the file's float32, in which 0.6 is 0.60000002.
            found[name] = general.integer(key, low=-1) if whole else round(general.number(key), 6)
    return found


def describe(
    checkpoint: Checkpoint, *, recode: Recode | None = None, overrides: Mapping[str, Any] | None = None
) -> Description:
    """`recode` replaces the large matrices. `overrides` replaces GGUF settings, named without the architecture."""
    with checkpoint.named_in_errors():
        return Description(checkpoint, recode, overrides or {})
