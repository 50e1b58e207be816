"""The numbers that GGUF gives to its types. The `gguf` package has them too, but takes long to import."""

from types import MappingProxyType

from plait.quant.layouts import LAYOUTS, Layout

STRING, ARRAY = 8, 9
# The other value types, as `struct` and NumPy spell them.
SCALARS = MappingProxyType(
    {0: "<B", 1: "<b", 2: "<H", 3: "<h", 4: "<I", 5: "<i", 6: "<f", 7: "<?", 10: "<Q", 11: "<q", 12: "<d"}
)

I32 = Layout("I32", 26, 1, 4)
# Enough to list a file's tensors, and to refuse them by name.
_NAMED_ONLY = (
    Layout("Q8_1", 9, 32, 40),
    Layout("Q8_K", 15, 256, 292),
    Layout("I8", 24, 1, 1),
    Layout("I16", 25, 1, 2),
    I32,
    Layout("I64", 27, 1, 8),
    Layout("F64", 28, 1, 8),
    Layout("Q1_0", 41, 128, 18),
)
TENSOR_TYPES = MappingProxyType({layout.ggml_type: layout for layout in (*_NAMED_ONLY, *LAYOUTS)})
