"""The names and tensors of models that mix KDA layers with latent attention."""

from dataclasses import replace
from itertools import takewhile
from types import MappingProxyType

from plait.models.hf.experts import translate_experts
from plait.models.hf.recurrent import translate_rates
from plait.models.hf.source import Draft
from plait.models.rows import cut

_GATE = {"dt_bias": "ssm_dt.bias", "A_log": "ssm_a", "f_proj": "ssm_f_a", "f_a_proj": "ssm_f_a", "f_b_proj": "ssm_f_b"}
_NAMES = {
    **{f"{module}{theirs}": ours for theirs, ours in _GATE.items() for module in ("", "forget_gate.")},
    **{f"{part}_conv1d": f"ssm_conv1d_{part}" for part in "qkv"},
    "conv1d": "ssm_conv1d",
    "b_proj": "ssm_beta",
    "g_proj": "ssm_g_a",
    "g_a_proj": "ssm_g_a",
    "g_b_proj": "ssm_g_b",
    "o_norm": "ssm_norm",
}
KDA_NAMES = MappingProxyType({f"layers.{{}}.self_attn.{theirs}": f"blk.{{}}.{ours}" for theirs, ours in _NAMES.items()})


def translate_kda(draft: Draft, size: int, taps: int, sign: int) -> None:
    """The tensors say which layers are KDA or dense, as configs do so in several ways. Rates get `sign`."""
    settings, tensors = draft.settings, draft.tensors
    linear = {name.split(".")[1] for name in tensors if name.endswith((".ssm_a", ".ssm_dt.bias", ".ssm_beta.weight"))}
    settings["attention.head_count_kv"] = [int(str(layer) not in linear) for layer in range(settings["block_count"])]
    settings["kda.head_dim"], settings["ssm.conv_kernel"] = size, taps
    translate_rates(draft, sign)
    translate_experts(draft)
    dense = (f"blk.{layer}.ffn_up.weight" in tensors for layer in range(settings["block_count"]))
    settings["leading_dense_block_count"], settings["expert_gating_func"] = len(list(takewhile(bool, dense))), 2
    for name in [name for name in tensors if name.endswith(".ssm_conv1d.weight") and tensors[name].rows % 3 == 0]:
        whole = tensors.pop(name)
        whole, rows = replace(whole, shape=(whole.rows, whole.width)), whole.rows // 3
        for index, part in enumerate("qkv"):
            third = replace(cut(whole, index * rows, rows), shape=(rows, 1, whole.width))
            draft.add(name.replace("conv1d", f"conv1d_{part}"), third)
