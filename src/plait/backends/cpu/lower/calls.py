"""The calls that a graph has been lowered to so far."""

from collections.abc import Callable, Hashable, Mapping
from typing import Any

from plait.backends.cpu.jit import Jit
from plait.backends.cpu.kernel import KernelFunction
from plait.backends.cpu.kernels.rows import padded
from plait.backends.cpu.pages import Pages, Slots
from plait.backends.cpu.program import Argument, Buffer, Call, Register
from plait.backends.cpu.weights import Weights
from plait.graph.ops import Node
from plait.graph.state import Paged, Recurrent


def count_of(node: Node) -> Register:
    return Register.OUTPUTS if node.cropped else Register.ROWS


class Calls:
    def __init__(
        self, jit: Jit, weights: Weights, pages: Mapping[Paged, Pages], slots: Mapping[Recurrent, Slots]
    ) -> None:
        self.jit, self.weights, self.pages = jit, weights, pages
        self.slots = {state: held.floats for state, held in slots.items()}  # each is [slots, size]
        self.made: list[Call] = []
        self.origins: list[Node] = []  # the node that each was made for
        self.buffers: dict[Node, Buffer] = {}
        # Work that several nodes use, such as a prepared input.
        self.shared: dict[Hashable, Any] = {}

    def add(self, call: Call) -> Call:
        self.made.append(call)
        return call

    def result(self, node: Node) -> Buffer:
        """A new buffer, which from now on stands for the node."""
        self.buffers[node] = Buffer(count_of(node), 4 * padded(node.width))
        return self.buffers[node]

    def row(
        self, node: Node, kernel: KernelFunction, *arguments: Argument | Node, gathers: bool = False, **settings: Any
    ) -> None:
        """Call a row kernel whose last parameter is the node's result. A node among the arguments is its buffer."""
        given = [self.buffers[argument] if isinstance(argument, Node) else argument for argument in arguments]
        result = self.result(node)
        self.add(Call(self.jit.kernel(kernel, **settings), (*given, result), result, count_of(node), gathers=gathers))


Rules = tuple[tuple[type[Node], Callable[[Calls, Any], None]], ...]
