"""From a conversation to its prompt, and to the rules by which its reply is written and read."""

from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import cached_property, partial
from itertools import islice
from typing import TYPE_CHECKING, Any, NamedTuple

from plait.engine.images import Eyes, Sight
from plait.engine.options import SamplingOptions
from plait.errors import InputError, TemplateError
from plait.media.parts import with_images
from plait.media.picture import Picture
from plait.memory.prefix import common_length, token_keys
from plait.text.chat import ChatTemplate
from plait.text.images import ImageTemplate
from plait.text.tokenizer import Tokenizer
from plait.text.turns.formats import Shape, Start, layout_of
from plait.text.turns.messages import Choice, Json, chosen, conversation, declarations
from plait.text.turns.schemas import Schema

if TYPE_CHECKING:
    from plait.engine.reading import Reader
    from plait.text.turns.dialect import Dialect

# What templates that do not read `enable_thinking` call that switch.
_THINKING_SWITCHES = ("thinking", "reasoning")
# Look-around, word boundaries and back-references, which llguidance lacks and schema libraries often write.
_BEYOND_GRAMMARS = r"\(\?<?[=!]|\\[bBk1-9]"


class ChatPrompt(NamedTuple):
    """A conversation as the model sees it. The rest says what its reply may hold."""

    text: str
    tokens: list[int]  # with -1 for each row of a picture
    shape: Shape
    choice: Choice
    strict: frozenset[str]
    settled: int  # the tokens before the generation prompt, or 0 if they were not counted
    sights: list[Sight]

    @property
    def continuing(self) -> bool:
        return self.shape.start in ("mid-reasoning", "mid-text")

    def boundaries(self, tokenizer: Tokenizer) -> list[int]:
        """Where the next turn parts from this one if its template rewrites the answer, and the first message's end."""
        if not self.settled:
            return []
        ends = (row for row, token in enumerate(self.tokens, 1) if token in tokenizer.end_tokens)
        return [self.settled, *islice(ends, 1)]

    def reader(self, tokenizer: Tokenizer, budget: int | None) -> Callable[[], "Reader"] | None:
        """What makes a reader for each answer, or None if an answer can be nothing but text."""
        shape = self.shape if self.choice.allowed else self.shape._replace(calls=None, tools={})
        if not shape.marks:
            return None
        from plait.engine.reading import Reader

        return partial(Reader, shape, tokenizer, budget)

    def constrained(
        self, options: SamplingOptions, tokenizer: Tokenizer, check: Callable[[SamplingOptions], object]
    ) -> SamplingOptions:
        """The options with one grammar for the whole reply, if it needs one. `check` compiles, or raises."""
        if options.constraints and self.shape.start == "mid-text":
            raise InputError(f"{options.constraints[0]} cannot be enforced on a message that is being continued")
        if not self.shape.tools and not (options.constraints and self.shape.layout.marks):
            return options
        from plait.engine.grammar.lark import constraint_rule, json_rule, with_lark
        from plait.engine.grammar.reply import closed, reply_grammar, without_patterns

        def compiled(source: str) -> SamplingOptions:
            whole = with_lark(options, source)
            check(whole)
            return whole

        def holding(tools: Mapping[str, Schema]) -> SamplingOptions:
            shape, answer = self.shape._replace(tools=tools), constraint_rule(options, tokenizer)
            return compiled(reply_grammar(shape, tokenizer, self.choice, answer))

        def loosened(unwanted: str) -> dict[str, Schema]:
            return tools | {name: without_patterns(tools[name], unwanted) for name in tools.keys() - self.strict}

        if options.constraints:
            check(options)  # so that an error names the option
        tools = {name: closed(schema) for name, schema in self.shape.tools.items()}
        try:
            if strict := [json_rule(tools[name]) for name in self.choice.allowed if name in self.strict]:
                rules = {f"tool{number}": rule for number, rule in enumerate(strict)}
                compiled("\n".join(f"{name}: {rule}" for name, rule in {"start": " | ".join(rules), **rules}.items()))
            with suppress(InputError):
                return holding(tools)
            with suppress(InputError):
                return holding(loosened(_BEYOND_GRAMMARS))
            return holding(loosened(""))
        except RecursionError:
            raise InputError("the tools' parameters are nested too deeply") from None
        except InputError as error:
            raise InputError(f"the tools' {error}") from None


class Prompter:
    """Makes prompts with one template. Counting their settled tokens takes a second rendering."""

    def __init__(self, template: ChatTemplate, eyes: Eyes, count_settled: bool = False) -> None:
        self._eyes = eyes
        self._template = template
        self._count_settled = count_settled
        self._layout = layout_of(template.source)

    def prompt(
        self,
        messages: object,
        *,
        tools: object = None,
        tool_choice: object = None,
        parallel_tool_calls: bool | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        prefill: bool | None = None,
    ) -> ChatPrompt:
        for name, flag in (("parallel_tool_calls", parallel_tool_calls), ("prefill", prefill)):
            if not isinstance(flag, bool | None):
                raise InputError(f"{name} must be True or False")
        variables = self._variables(chat_template_kwargs)
        messages, sights = self._look(messages)
        seeing = self._image_template.showing([sight.layout for sight in sights]) if sights else None
        template = seeing or self._template
        turns, declared = conversation(messages, seeing.stamp if seeing else None), declarations(tools)
        functions = {tool["function"]["name"]: tool["function"] for tool in declared}
        choice = chosen(tool_choice, list(functions), parallel=parallel_tool_calls is not False)
        continued = None if prefill is False else _continued(turns)
        calls = None
        if declared or any("tool_calls" in turn or turn["role"] == "tool" for turn in turns):
            calls = self._dialect.calls
            # A model that is only taught about tools does better not to hear of those that it may not call.
            shown = declared if choice.allowed or self._dialect.writes_tools else []
            turns, declared = self._dialect.adapt(turns, shown)
        text, tokens = template.prompt(turns, declared or None, variables, continued)
        self._template.check_reads()
        schemas = {name: function["parameters"] for name, function in functions.items()}
        strict = frozenset(name for name, function in functions.items() if function.get("strict"))
        shape = Shape(self._layout, self._start(text, turns[-1], continued), calls, schemas)
        settled = 0
        if self._count_settled and continued is None:
            # A template that insists on a generation prompt costs only a longer replay.
            with suppress(TemplateError):
                _, closed = template.prompt(turns, declared or None, variables | {"add_generation_prompt": False})
                settled = common_length(token_keys(tokens), token_keys(closed))
        return ChatPrompt(text, tokens, shape, choice, strict, settled, sights)

    def _look(self, messages: object) -> tuple[object, list[Sight]]:
        """The messages without their pictures' contents, and the pictures."""
        sights: list[Sight] = []

        def take(source: object, name: str) -> None:
            _ = self._eyes.vision  # a text model refuses before any file is read
            sights.append(self._eyes.look(Picture.of(source, name), len(sights)))

        return with_images(messages, take), sights

    @cached_property
    def _image_template(self) -> ImageTemplate:
        family = self._eyes.vision.family
        return ImageTemplate(self._template, family.placeholder, family.frame)

    @cached_property
    def _dialect(self) -> "Dialect":
        from plait.text.turns.dialect import find_dialect

        return find_dialect(self._template)

    def _variables(self, given: object) -> Json:
        given = {} if given is None else given
        if not (isinstance(given, Mapping) and all(isinstance(key, str) for key in given)):
            raise InputError("chat_template_kwargs must be a dict whose keys are names")
        if taken := given.keys() & {"self", "messages", "tools"}:
            raise InputError(f"chat_template_kwargs cannot set {min(taken)!r}")
        if "enable_thinking" in given and "enable_thinking" not in self._template.source:
            return {**dict.fromkeys(_THINKING_SWITCHES, given["enable_thinking"]), **given}
        return dict(given)

    def _start(self, prompt: str, last: Json, continued: str | None) -> Start:
        opening, closing = self._layout.think_open, self._layout.think_close
        if continued is not None:
            unclosed = opening and last["content"].lstrip().startswith(opening) and closing not in last["content"]
            return "mid-reasoning" if closing and (unclosed or continued != "content") else "mid-text"
        if opening and prompt.rstrip().endswith(opening):
            return "reasoning"
        # Where every message has a frame, reasoning ends as a user's turn does.
        return (
            "answer" if closing and closing != self._layout.text_close and prompt.rstrip().endswith(closing) else "turn"
        )


def _continued(turns: list[Json]) -> str | None:
    """The part of a final assistant message that the reply goes on with. An empty message is dropped."""
    last = turns[-1]
    if last["role"] != "assistant" or "tool_calls" in last:
        return None
    if last["content"]:
        return "content"
    if "reasoning_content" in last:
        return "reasoning_content"
    if len(turns) > 1:
        turns.pop()
    return None
