"""The few PTX instructions that unpack weights, in NumPy, so that no GPU is needed to run them."""

import re

import numpy as np


def _prmt(a, b, selector):
    source = a.astype(np.uint64) | b.astype(np.uint64) << 32
    result = 0
    for place in range(4):
        nibble = selector >> 4 * place & 15
        byte = (source >> 8 * (nibble & 7) & 255).astype(np.uint32)
        result |= np.where(nibble & 8, 255 * (byte >> 7), byte) << 8 * place
    return result


def _lop3(a, b, c, table):
    terms = ((a if i & 4 else ~a) & (b if i & 2 else ~b) & (c if i & 1 else ~c) * (table >> i & 1) for i in range(8))
    return np.bitwise_or.reduce(list(terms))


def _pairs(function):
    """float16 arithmetic on both halves of a register, rounded once."""
    return lambda *registers: (
        function(*(register.view(np.float16).astype(np.float64) for register in registers))
        .astype(np.float16)
        .view(np.uint32)
    )


INSTRUCTIONS = {
    "mov.b32": lambda a: a,
    "and.b32": np.bitwise_and,
    "shl.b32": np.left_shift,
    "shr.b32": np.right_shift,
    "prmt.b32": _prmt,
    "lop3.b32": _lop3,
    "sub.rn.f16x2": _pairs(np.subtract),
    "mul.rn.f16x2": _pairs(np.multiply),
    "fma.rn.f16x2": _pairs(lambda a, b, c: a * b + c),
}


def run_on_pairs(text, arrays):
    """float16 results, as with Triton's `pack=2`: two 16-bit elements share a register, and wider ones do not."""
    arrays = np.broadcast_arrays(*arrays)
    inputs = [column for array in arrays for column in array.reshape(-1, 2).copy().view(np.uint32).T]
    registers = {f"${number}": np.ascontiguousarray(value) for number, value in enumerate(inputs, 1)}
    for name, operands in re.findall(r"(\w+\.[\w.]+) ([^;]+);", text):
        target, *sources = operands.split(", ")
        values = [registers[s] if s in registers else np.full_like(inputs[0], int(s, 0)) for s in sources]
        registers[target] = INSTRUCTIONS[name](*values)
    return registers["$0"].view(np.float16).reshape(arrays[0].shape)
