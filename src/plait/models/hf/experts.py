"""The names and settings of mixtures of experts."""

from types import MappingProxyType

from plait.models.hf.source import Draft
from plait.models.rows import cut

_PARTS = ("gate", "up", "down")


def expert_names(module: str = "layers.{}.mlp") -> MappingProxyType[str, str]:
    """A mixture's tensors under `module`: a matrix for each expert or, as transformers holds them, a stack of all."""
    names = {
        "gate": "ffn_gate_inp",
        "gate.e_score_correction_bias": "exp_probs_b.bias",
        **{f"experts.{{}}.{part}_proj": f"ffn_{part}_exps" for part in _PARTS},
        **{f"experts.{part}_proj": f"ffn_{part}_exps.weight" for part in ("gate_up", "up", "down")},
        **{f"shared_expert{s}.{part}_proj": f"ffn_{part}_shexp" for part in _PARTS for s in ("", "s")},
        "shared_expert_gate": "ffn_gate_inp_shexp",
    }
    return MappingProxyType({f"{module}.{theirs}": f"blk.{{}}.{ours}" for theirs, ours in names.items()})


def translate_experts(draft: Draft) -> None:
    """What most mixtures' configs say alike. Fused gate and up stacks are parted, as every GGUF reader takes those."""
    config, settings = draft.config, draft.settings
    spelling = next((key for key in ("n_routed_experts", "num_experts") if key in config), "num_local_experts")
    settings["expert_count"] = config.integer(spelling)
    settings["expert_used_count"] = config.integer(
        "top_k_experts" if "top_k_experts" in config else "num_experts_per_tok"
    )
    counts = {
        "moe_intermediate_size": "expert_feed_forward_length",
        "shared_expert_intermediate_size": "expert_shared_feed_forward_length",
        "n_shared_experts": "expert_shared_count",
        "first_k_dense_replace": "leading_dense_block_count",
        "n_group": "expert_group_count",
        "topk_group": "expert_group_used_count",
    }
    settings.update({ours: config.integer(theirs, low=0) for theirs, ours in counts.items() if theirs in config})
    if "routed_scaling_factor" in config:
        settings["expert_weights_scale"] = config.positive("routed_scaling_factor")
    if "norm_topk_prob" in config:
        settings["expert_weights_norm"] = config.flag("norm_topk_prob", True)
    part_gate_and_up(draft, "_exps")


def part_gate_and_up(draft: Draft, suffix: str) -> None:
    for name, both in list(draft.tensors.items()):
        # A shape that does not fit is refused when the model is built.
        if name.endswith(f".ffn_gate_up{suffix}.weight") and len(both.shape) in (2, 3) and both.shape[-2] % 2 == 0:
            del draft.tensors[name]
            for index, part in enumerate(("gate", "up")):
                half, target = both.shape[-2] // 2, name.replace("gate_up", part)
                draft.add(target, cut(both, index * half, half))
