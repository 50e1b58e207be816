"""Jinja with transformers' settings, for templates that come from strangers.

Jinja's sandbox keeps a template from reaching Python. This adds limits on time and memory: every loop, call, filter
and operator, and everything that is written or joined, is charged to a Budget.
"""

import functools
import json
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping
from datetime import datetime
from typing import Any, NoReturn

import jinja2
from jinja2 import nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.runtime import Context
from jinja2.sandbox import ImmutableSandboxedEnvironment
from jinja2.utils import Namespace
from jinja2.visitor import NodeTransformer

from plait.errors import TemplateError
from plait.text.budget import FILTER_COSTS, METHOD_COSTS, OPERATOR_COSTS, Budget, Estimate, size_of

MAX_SOURCE = 2**18
# These can take far more than their input, and have no use in a prompt.
_DROPPED_FILTERS = ("batch", "pprint", "slice", "striptags", "urlize", "wordwrap")
_DROPPED_METHODS = ("encode", "expandtabs", "striptags", "to_bytes", "translate")
# These give a number, or a part of their input, so they cost no memory.
_FREE_FILTERS = ("attr", "count", "d", "default", "first", "last", "length")


class Template:
    def __init__(self, source: str) -> None:
        if len(source) > MAX_SOURCE:
            raise TemplateError(f"the chat template has {len(source)} characters; the limit is {MAX_SOURCE}")
        self._sandbox = _Sandbox()
        try:
            tree = _Metering().visit(self._sandbox.parse(source))
            self._compiled = self._sandbox.from_string(tree.set_environment(self._sandbox))
        except jinja2.TemplateSyntaxError as error:
            raise TemplateError(f"the chat template is broken at line {error.lineno}: {_one_line(error)}") from None
        except (RecursionError, SyntaxError, MemoryError, ValueError) as error:
            raise TemplateError(f"the chat template cannot be compiled: {_one_line(error)}") from None

    def render(self, variables: Mapping[str, object]) -> str:
        budget = self._sandbox.current.budget = Budget(size_of(variables))
        try:
            return budget.charge(self._compiled.render(variables))
        except TemplateError:
            raise
        except Exception as error:  # a template can raise whatever its operations do
            raise TemplateError(f"the chat template failed: {_one_line(error)}") from None


def _one_line(message: object) -> str:
    return " ".join(str(message)[:500].split())


class _Generation(Extension):
    """{% generation %} marks the assistant's text for training, and changes nothing here."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> nodes.Node:
        line = next(parser.stream).lineno
        return nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True), lineno=line)


class _Dict:
    """Stands in for the class, whose unbound methods would change a dict in place."""

    fromkeys = staticmethod(dict.fromkeys)

    def __call__(self, /, *args: Any, **kwargs: Any) -> dict[Any, Any]:
        return dict(*args, **kwargs)


class _Namespace(Namespace):
    def __repr__(self) -> str:
        # A namespace can grow after a list that holds it has been paid for.
        return "<Namespace>"


class _Metering(NodeTransformer):
    """Routes through a filter what the sandbox has no hook for."""

    def generic_visit(self, node: nodes.Node, *args: Any, **kwargs: Any) -> nodes.Node:
        node = super().generic_visit(node)
        if isinstance(node, nodes.For):
            node.iter = _through("_steps", node.iter)
        elif isinstance(node, nodes.Output | nodes.Concat):
            node.nodes = [_through("_charge", child) for child in node.nodes]
        elif isinstance(node, nodes.AssignBlock) and node.filter is None:
            node.filter = _charged_block(node)
        elif isinstance(node, nodes.Filter) and node.node is None:
            node.node = _charged_block(node)
        elif isinstance(node, nodes.Getitem) and isinstance(node.arg, nodes.Slice):
            return _through("_slice", node)
        elif _builds_container(node):
            return _through("_charge", node)
        return node


def _builds_container(node: nodes.Node) -> bool:
    if isinstance(node, nodes.Name):
        return node.ctx == "load" and node.name in ("varargs", "kwargs")
    return isinstance(node, nodes.List | nodes.Dict) or (isinstance(node, nodes.Tuple) and node.ctx == "load")


def _through(name: str, node: nodes.Node) -> nodes.Filter:
    return nodes.Filter(node, name, [], [], None, None, lineno=node.lineno)


def _charged_block(node: nodes.Node) -> nodes.Filter:
    """A filter with no operand takes the text that its block wrote."""
    return nodes.Filter(None, "_charge", [], [], None, None, lineno=node.lineno)


class _Sandbox(ImmutableSandboxedEnvironment):
    intercepted_binops = frozenset(("+", "-", "*", "**", "%"))

    def __init__(self) -> None:
        super().__init__(trim_blocks=True, lstrip_blocks=True, optimized=False, extensions=[_Generation, loopcontrols])
        # While compiling there is no budget, so Jinja's attempts to run filters early fail, and it gives them up.
        self.current = threading.local()
        filters: dict[str, Callable[..., Any]] = {**self.filters, "tojson": self._to_json}
        self.filters = {
            name: function if name in _FREE_FILTERS else self._metered(function, FILTER_COSTS.get(name))
            for name, function in filters.items()
            if name not in _DROPPED_FILTERS
        }
        self.filters |= {"_steps": self._steps, "_slice": self._slice, "_charge": lambda item: self.budget.charge(item)}
        del self.globals["lipsum"]
        self.globals |= {"raise_exception": _refuse, "strftime_now": _strftime_now}
        self.globals |= {"dict": _Dict(), "namespace": lambda *args, **kwargs: _Namespace(*args, **kwargs)}
        # These apply % to their operand, which for a string is formatting.
        self.tests |= {
            "divisibleby": lambda value, num: self._operate("%", value, num) == 0,
            "even": lambda value: self._operate("%", value, 2) == 0,
            "odd": lambda value: self._operate("%", value, 2) == 1,
        }

    @property
    def budget(self) -> Budget:
        budget: Budget = self.current.budget
        return budget

    def is_safe_attribute(self, obj: Any, attr: str, value: Any) -> bool:
        return not (callable(value) and attr in _DROPPED_METHODS) and super().is_safe_attribute(obj, attr, value)

    def call_binop(self, context: Context, operator: str, left: Any, right: Any) -> Any:
        return self._operate(operator, left, right)

    def _operate(self, operator: str, left: Any, right: Any) -> Any:
        if estimate := OPERATOR_COSTS.get(operator):
            self.budget.allow(estimate(left, right))
        return self.budget.charge(self.binop_table[operator](left, right))

    def call(self, context: Context, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        # The sandbox hands out str.format in a wrapper.
        method = getattr(function, "__wrapped__", function)
        owner, name = getattr(method, "__self__", None), getattr(method, "__name__", "")
        if isinstance(owner, str) and name in METHOD_COSTS:
            args = _listed(args)
            given = {key: value for key, value in kwargs.items() if key not in ("_loop_vars", "_block_vars")}
            self.budget.allow(METHOD_COSTS[name](owner, *args, **given))
        result = super().call(context, function, *args, **kwargs)
        if isinstance(result, range) or (isinstance(owner, dict) and name == "get"):
            self.budget.spend(0)
            return result
        if isinstance(result, Namespace):
            self.budget.spend(size_of((args, list(kwargs))))
        return self.budget.charge(result)

    def _metered(self, function: Callable[..., Any], estimate: Estimate | None) -> Callable[..., Any]:
        # Jinja passes some filters its own state first.
        skipped = int(hasattr(function, "jinja_pass_arg"))

        @functools.wraps(function)
        def metered(*args: Any, **kwargs: Any) -> Any:
            budget = self.budget
            if estimate:
                args = _listed(args)
                budget.allow(estimate(*args[skipped:], **kwargs))
            result = function(*args, **kwargs)
            return budget.charge_each(result) if isinstance(result, Iterator) else budget.charge(result)

        return metered

    def _steps(self, items: Iterable[object]) -> Iterator[object]:
        budget = self.budget
        for item in items:
            budget.spend(0)
            yield item

    def _slice(self, value: Any) -> Any:
        """A slice copies references, not what they refer to."""
        self.budget.spend(len(value) * (1 if isinstance(value, str) else 8))
        return value

    def _to_json(
        self, x: object, ensure_ascii: bool = False, indent: Any = None, separators: Any = None, sort_keys: bool = False
    ) -> str:
        """transformers' tojson, which unlike Jinja's neither sorts keys nor escapes HTML."""
        encoder = json.JSONEncoder(ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys)
        if indent is None and separators is None:
            return encoder.encode(x)
        self.budget.allow(1000 * (indent if isinstance(indent, int) else size_of(indent)))
        return "".join(self.budget.charge_each(encoder.iterencode(x)))


def _listed(args: tuple[Any, ...]) -> tuple[Any, ...]:
    """Arguments that can be measured and still be used."""
    return tuple(list(arg) if isinstance(arg, Iterator) else arg for arg in args)


def _refuse(message: object) -> NoReturn:
    raise TemplateError(f"the chat template refused the conversation: {_one_line(message)}")


def _strftime_now(format: str) -> str:
    if len(format) > 256:
        raise ValueError("the date format is too long")
    return datetime.now().strftime(format)
