"""The registry. A family that is listed here loads, converts and is covered by the conformance tests."""

from types import MappingProxyType

from plait.models.families.bert import BERT
from plait.models.families.deepseek import DEEPSEEK2
from plait.models.families.gemma import GEMMA2, GEMMA3, GEMMA_EMBEDDING
from plait.models.families.gemma4 import GEMMA4
from plait.models.families.glm import GLM4, GLM4_MOE
from plait.models.families.gpt2 import GPT2
from plait.models.families.gpt_oss import GPT_OSS
from plait.models.families.granite import GRANITE, GRANITE_MOE
from plait.models.families.llama import LLAMA
from plait.models.families.modern_bert import MODERN_BERT
from plait.models.families.nemotron_h import NEMOTRON_H, NEMOTRON_H_MOE
from plait.models.families.nomic_bert import NOMIC_BERT
from plait.models.families.phi3 import PHI3
from plait.models.families.qwen import QWEN2, QWEN3, QWEN3_MOE
from plait.models.families.qwen_hybrid import QWEN3_NEXT, QWEN35, QWEN35_MOE
from plait.models.families.qwen_vl import QWEN2_VL, QWEN3_VL, QWEN3_VL_MOE
from plait.models.families.smollm3 import SMOLLM3

_ALL = (
    LLAMA,
    QWEN2,
    QWEN3,
    QWEN3_MOE,
    QWEN2_VL,
    QWEN3_VL,
    QWEN3_VL_MOE,
    PHI3,
    SMOLLM3,
    GRANITE,
    GRANITE_MOE,
    GLM4,
    GLM4_MOE,
    GPT2,
    GEMMA2,
    GEMMA3,
    GEMMA4,
    GPT_OSS,
    DEEPSEEK2,
    QWEN3_NEXT,
    QWEN35,
    QWEN35_MOE,
    NEMOTRON_H,
    NEMOTRON_H_MOE,
    GEMMA_EMBEDDING,
    BERT,
    NOMIC_BERT,
    MODERN_BERT,
)
FAMILIES = MappingProxyType({family.architecture: family for family in _ALL})
