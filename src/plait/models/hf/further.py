"""The names and settings of the blocks that predict further tokens. GGUF numbers them after the trunk's."""

from types import MappingProxyType

from plait.formats.settings import Settings
from plait.models.hf.source import Draft

MTP_ALIASES = MappingProxyType({"num_mtp_layers": "num_nextn_predict_layers"})
_MODULES = ("enorm", "hnorm", "eh_proj", "embed_tokens", "shared_head.norm", "shared_head.head")
FURTHER_NAMES = MappingProxyType(
    {f"layers.{{}}.{name}": f"blk.{{}}.nextn.{name.replace('.', '_')}" for name in _MODULES}
)


def numbered_on(name: str, config: Settings) -> str | None:
    """A `Source.further` for checkpoints that number these blocks as GGUF does."""
    kind, _, rest = name.partition(".")
    count, number = config.integer("num_nextn_predict_layers", 0, low=0), rest.partition(".")[0]
    if not (count and kind == "layers" and number.isdecimal() and len(number) < 10):
        return None
    return name if 0 <= int(number) - config.integer("num_hidden_layers") < count else None


def further_blocks(draft: Draft) -> int:
    """How many the checkpoint holds, which its config may not say."""
    return sum(name.endswith(".nextn.eh_proj.weight") for name in draft.tensors)


def translate_further(draft: Draft, count: int) -> None:
    """A count that is listed for each layer is the largest of the trunk's in these blocks, and a flag is off.

    llama.cpp wants an indexer's list for the trunk alone.
    """
    settings, layers = draft.settings, draft.settings["block_count"]
    for key, value in settings.items():
        listed = key.startswith(("attention.", "feed_forward")) and not key.startswith("attention.indexer.")
        if listed and isinstance(value, list) and len(value) == layers:
            settings[key] = value + [False if isinstance(value[0], bool) else max(value)] * count
    settings["block_count"], settings["nextn_predict_layers"] = layers + count, count
