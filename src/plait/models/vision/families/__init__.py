"""The registry. A family that is listed here loads, converts and is covered by the vision conformance tests."""

from types import MappingProxyType

from plait.models.vision.families.gemma3 import GEMMA3
from plait.models.vision.families.idefics3 import IDEFICS3
from plait.models.vision.families.llava import LLAVA

_ALL = (IDEFICS3, GEMMA3, LLAVA)
VISION_FAMILIES = MappingProxyType({family.projector: family for family in _ALL})
