"""The registry. A family that is listed here loads, converts and is covered by the vision conformance tests."""

from types import MappingProxyType

from plait.models.vision.families.cogvlm import COGVLM
from plait.models.vision.families.gemma3 import GEMMA3
from plait.models.vision.families.gemma3n import GEMMA3N
from plait.models.vision.families.gemma4 import GEMMA4, GEMMA4_UNIFIED
from plait.models.vision.families.glm4v import GLM4V
from plait.models.vision.families.idefics3 import IDEFICS3
from plait.models.vision.families.llava import LLAVA
from plait.models.vision.families.minicpm import MINICPM_V46
from plait.models.vision.families.qwen_vl import QWEN2_VL, QWEN3_VL, QWEN25_VL
from plait.models.vision.families.resampler import MINICPM_V
from plait.models.vision.families.youtu import YOUTU_VL

_ALL = (
    *(IDEFICS3, GEMMA3, GEMMA3N, GEMMA4, GEMMA4_UNIFIED, LLAVA, QWEN2_VL, QWEN25_VL, QWEN3_VL, GLM4V),
    *(COGVLM, MINICPM_V, MINICPM_V46, YOUTU_VL),
)
VISION_FAMILIES = MappingProxyType({family.projector: family for family in _ALL})
