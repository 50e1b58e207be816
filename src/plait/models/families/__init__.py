"""The registry. A family that is listed here loads, converts and is covered by the conformance tests."""

from types import MappingProxyType

from plait.models.families.bert import BERT
from plait.models.families.llama import LLAMA
from plait.models.families.modern_bert import MODERN_BERT
from plait.models.families.nomic_bert import NOMIC_BERT
from plait.models.families.qwen import QWEN2, QWEN3
from plait.models.families.qwen_vl import QWEN2_VL, QWEN3_VL

FAMILIES = MappingProxyType(
    {family.architecture: family for family in (LLAMA, QWEN2, QWEN3, QWEN2_VL, QWEN3_VL, BERT, NOMIC_BERT, MODERN_BERT)}
)
