"""The names and settings of DeepSeek's indexer, and of the layers that share one."""

from types import MappingProxyType

from plait.models.blocks.indexer import HEADS, KEY_WIDTH, TOP_K, TYPES
from plait.models.hf.source import Draft

_MODULES = (("wq_b", "attn_q_b"), ("wk", "attn_k"), ("k_norm", "k_norm"), ("weights_proj", "proj"))
INDEXER_NAMES = MappingProxyType(
    {f"layers.{{}}.self_attn.indexer.{theirs}": f"blk.{{}}.indexer.{ours}" for theirs, ours in _MODULES}
)
_OWN = MappingProxyType({"full": True, "F": True, "shared": False, "S": False})


def translate_indexer(draft: Draft) -> None:
    names = {"index_n_heads": HEADS, "index_head_dim": KEY_WIDTH, "index_topk": TOP_K}
    draft.settings.update({ours: draft.config.integer(theirs) for theirs, ours in names.items()})


def scheduled(layers: int, period: int, leading: int) -> list[bool]:
    """Which layers have an indexer: the `leading` ones, and then one in each `period`."""
    return [max(layer - leading + 1, 0) % period == 0 for layer in range(layers)]


def translate_sharing(draft: Draft) -> None:
    """A config lists the layers that have an indexer of their own, spells them as letters, or gives a rule."""
    config, layers = draft.config, draft.settings["block_count"]
    key = "indexer_types" if "indexer_types" in config else "index_topk_pattern"
    if key not in config:
        period, leading = (
            config.integer("index_topk_freq", 1, low=0),
            config.integer("index_skip_topk_offset", 2, low=0),
        )
        draft.settings[TYPES] = scheduled(layers, period or 1, leading)
        return
    kinds = list(config.text(key)) if isinstance(config.get(key), str) else config.items(key, str)
    if len(kinds) != layers or set(kinds) - set(_OWN):
        config.malformed(key, f"full or shared for each of {layers} layers", config.get(key))
    draft.settings[TYPES] = [_OWN[kind] for kind in kinds]
