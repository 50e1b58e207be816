"""The registry. A family that is listed here loads, converts and is covered by the conformance tests."""

from collections.abc import Iterator, Mapping
from importlib import import_module
from types import MappingProxyType

from plait.models.family import Family

# Where each architecture is defined in this package.
_HOMES = MappingProxyType(
    {
        "llama": "llama.LLAMA",
        "llama4": "llama4.LLAMA4",
        "mistral3": "mistral3.MISTRAL3",
        "qwen2": "qwen.QWEN2",
        "qwen3": "qwen.QWEN3",
        "vllm-decision2": "qwen.DECISION2",
        "qwen3moe": "qwen.QWEN3_MOE",
        "qwen2vl": "qwen_vl.QWEN2_VL",
        "qwen3vl": "qwen_vl.QWEN3_VL",
        "qwen3vlmoe": "qwen_vl.QWEN3_VL_MOE",
        "cogvlm": "cogvlm.COGVLM",
        "phi3": "phi3.PHI3",
        "smollm3": "smollm3.SMOLLM3",
        "granite": "granite.GRANITE",
        "granitemoe": "granite.GRANITE_MOE",
        "granitehybrid": "granite.GRANITE_HYBRID",
        "lfm2": "lfm2.LFM2",
        "lfm2moe": "lfm2.LFM2_MOE",
        "hy_v3": "hunyuan.HY_V3",
        "cohere2moe": "cohere.COHERE2_MOE",
        "mimo2": "mimo.MIMO2",
        "step35": "step.STEP35",
        "graniteswitch": "granite_switch.GRANITE_SWITCH",
        "glm4": "glm.GLM4",
        "glm4moe": "glm.GLM4_MOE",
        "grok": "grok.GROK",
        "gpt2": "gpt2.GPT2",
        "gemma2": "gemma.GEMMA2",
        "gemma3": "gemma.GEMMA3",
        "gemma3n": "gemma3n.GEMMA3N",
        "gemma4": "gemma4.GEMMA4",
        "gpt-oss": "gpt_oss.GPT_OSS",
        "deepseek2": "deepseek.DEEPSEEK2",
        "deepseek4": "deepseek4.DEEPSEEK4",
        "deepseek32": "deepseek_sparse.DEEPSEEK32",
        "glm-dsa": "deepseek_sparse.GLM_DSA",
        "qwen3next": "qwen_hybrid.QWEN3_NEXT",
        "qwen35": "qwen_hybrid.QWEN35",
        "qwen35moe": "qwen_hybrid.QWEN35_MOE",
        "qwen4exp": "qwen4exp.QWEN4_EXP",
        "bailingmoe3": "bailing.BAILING_MOE3",
        "glm5-next": "glm5_next.GLM5_NEXT",
        "nemotron_h": "nemotron_h.NEMOTRON_H",
        "nemotron_h_moe": "nemotron_h.NEMOTRON_H_MOE",
        "gemma-embedding": "gemma.GEMMA_EMBEDDING",
        "bert": "bert.BERT",
        "nomic-bert": "nomic_bert.NOMIC_BERT",
        "modern-bert": "modern_bert.MODERN_BERT",
    }
)


class _Families(Mapping[str, Family]):
    """Imports a family when it is asked for, so that start-up does not grow with their number.

    Another package's family can be looked up, but is not listed.
    """

    def __getitem__(self, architecture: str) -> Family:
        if architecture not in _HOMES:
            from plait.models.families.plugins import named

            if registered := named(architecture):
                return registered
        module, name = _HOMES[architecture].split(".")
        family: Family = getattr(import_module(f"{__name__}.{module}"), name)
        assert family.architecture == architecture
        return family

    def __iter__(self) -> Iterator[str]:
        return iter(_HOMES)

    def __len__(self) -> int:
        return len(_HOMES)


FAMILIES: Mapping[str, Family] = _Families()
