"""How models write reasoning and tool calls, as data. The parser and the grammar are both driven by these.

In a pattern, a newline stands for any white space or none, and NAME, KEY and ID for what they say.
"""

from collections.abc import Mapping
from types import MappingProxyType
from typing import Any, Literal, NamedTuple

# Where the prompt leaves off: at a new turn, in reasoning that it opened, after that, or in words that it continues.
Start = Literal["turn", "reasoning", "answer", "mid-reasoning", "mid-text"]

NAME = r"[A-Za-z0-9_.:/-]"
"""A character of a tool's name or a call's id."""
KEY = r'[^<>"\n]'
"""A character of an argument's name, where that is not written as JSON."""


class Layout(NamedTuple):
    """The marks round a reply's reasoning and its text. `framed` says that no text comes without its marks."""

    think_open: str = ""
    think_close: str = ""
    text_opens: tuple[str, ...] = ()
    text_close: str = ""
    framed: bool = False

    @property
    def marks(self) -> tuple[str, ...]:
        return tuple(mark for mark in (self.think_open, self.think_close, *self.text_opens, self.text_close) if mark)


class Tags(NamedTuple):
    """Arguments as tagged pairs. A string is written as it is, with `padding` on each side, and the rest as JSON."""

    open: str
    close: str
    padding: str = ""
    open_json: str | None = None
    """What opens a value that is not a string, if the format tells them apart."""


class Calls(NamedTuple):
    """A run of calls: `open`, then `head`, arguments and `tail` for each with `separator` between, then `close`."""

    triggers: tuple[str, ...]
    """The text that starts a run. Every opening begins with one."""
    head: str
    tail: str = ""
    open: str = ""
    separator: str | None = "\n"
    """None if a turn holds one call at most."""
    close: str = ""
    aliases: tuple[str, ...] = ()
    """Other ways to write `open` and the first `head`."""
    tags: Tags | None = None
    quote: str = '"'
    """Without tags, arguments are JSON; or with any other quote, JSON with bare keys and no escapes."""
    prose: bool = True
    """Whether the template takes text beside calls. If not, the text joins the reasoning."""
    id_length: int | None = None
    """The length of a call's id, if the template insists on one."""

    @property
    def is_json(self) -> bool:
        return self.tags is None and self.quote == '"'

    @property
    def openings(self) -> tuple[str, ...]:
        return (self.open + self.head, *self.aliases)

    @property
    def marks(self) -> tuple[str, ...]:
        tags = (self.tags.open, self.tags.close) if self.tags else ()
        return (*self.openings, self.tail, self.close, self.quote, *tags)


class Shape(NamedTuple):
    """What one reply may look like. `tools` gives the parameters of each tool that it may call."""

    layout: Layout = Layout()
    start: Start = "turn"
    calls: Calls | None = None
    tools: Mapping[str, Mapping[str, Any]] = MappingProxyType({})

    @property
    def triggers(self) -> tuple[str, ...]:
        patterns = self.calls.triggers if self.calls else ()
        return tuple(dict.fromkeys(pattern.replace("NAME", name) for pattern in patterns for name in self.tools))

    @property
    def marks(self) -> tuple[str, ...]:
        return self.layout.marks + (self.calls.marks if self.calls else ())


_THINK = Layout("<think>", "</think>")
_NEXT_MESSAGE = "<|end|><|start|>assistant"
# Each with the text that shows that a template uses it. The first that fits is taken.
_LAYOUTS = (
    (
        "<|channel|>analysis<|message|>",
        Layout(
            "<|channel|>analysis<|message|>",
            _NEXT_MESSAGE,
            ("<|channel|>final<|message|>", "<|channel|>commentary<|message|>"),
            _NEXT_MESSAGE,
            framed=True,
        ),
    ),
    (
        "<|START_TEXT|>",
        Layout("<|START_THINKING|>", "<|END_THINKING|>", ("<|START_TEXT|>",), "<|END_TEXT|>", framed=True),
    ),
    (
        "<|START_RESPONSE|>",
        Layout("<|START_THINKING|>", "<|END_THINKING|>", ("<|START_RESPONSE|>",), "<|END_RESPONSE|>"),
    ),
    ("<|channel>thought", Layout("<|channel>thought", "<channel|>")),
    ("<response></response>", _THINK._replace(text_opens=("<response>",), text_close="</response>")),
    ("</think>", _THINK),
    ("<think>", _THINK),
    ("[THINK]", Layout("[THINK]", "[/THINK]")),
)

_NAMED = '{"name": "NAME", "arguments": '
_BARE = '{"name": "NAME", "parameters": '
GENERIC = Calls(("<tool_call>",), "<tool_call>\n" + _NAMED, "}\n</tool_call>")
"""What a model is taught if its template has no place for tools. Many know it already."""

CALL_FORMATS = (
    GENERIC,
    Calls(
        ("<tool_call>",),
        "<tool_call>\n<function=NAME>",
        "\n</function>\n</tool_call>",
        tags=Tags("<parameter=KEY>", "</parameter>", padding="\n"),
    ),
    Calls(
        ("<tool_call>",),
        "<tool_call>NAME",
        "\n</tool_call>",
        tags=Tags("<arg_key>KEY</arg_key>\n<arg_value>", "</arg_value>"),
    ),
    *(
        Calls(
            (f"<｜DSML｜{block}>",),
            '<｜DSML｜invoke name="NAME">',
            "\n</｜DSML｜invoke>",
            open=f"<｜DSML｜{block}>\n",
            close=f"\n</｜DSML｜{block}>",
            tags=Tags(
                '<｜DSML｜parameter name="KEY" string="true">',
                "</｜DSML｜parameter>",
                open_json='<｜DSML｜parameter name="KEY" string="false">',
            ),
        )
        for block in ("tool_calls", "function_calls")  # DeepSeek 4's, and V3.2's
    ),
    Calls(
        ("<｜tool▁calls▁begin｜>",),
        "<｜tool▁call▁begin｜>NAME<｜tool▁sep｜>",
        "<｜tool▁call▁end｜>",
        open="<｜tool▁calls▁begin｜>",
        close="<｜tool▁calls▁end｜>",
    ),
    Calls(("<|tool_call>",), "<|tool_call>call:NAME", "<tool_call|>", quote='<|"|>', prose=False),
    Calls(
        ("<|tool_call|>", "<tool_call>"),
        _NAMED,
        "}",
        open="<|tool_call|>\n[\n",
        separator=",\n",
        close="\n]",
        aliases=("<tool_call>\n[\n" + _NAMED,),  # what Granite 3.1 writes, whatever its template asks for
    ),
    Calls(
        ("<|START_ACTION|>",),
        '{"tool_call_id": "ID", "tool_name": "NAME", "parameters": ',
        "}",
        open="<|START_ACTION|>[\n",
        separator=",\n",
        close="\n]<|END_ACTION|>",
    ),
    Calls(("[TOOL_CALLS]",), _NAMED, ', "id": "ID"}', open="[TOOL_CALLS]\n[", separator=",\n", close="]", id_length=9),
    Calls(
        ("to=functions.", "<|channel|>commentary to="),
        "to=functions.NAME<|channel|>commentary json<|message|>",
        separator=None,
        aliases=(
            "to=functions.NAME<|channel|>commentary <|constrain|>json<|message|>",
            "<|channel|>commentary to=functions.NAME\n<|constrain|>json<|message|>",
            "<|channel|>commentary to=functions.NAME\njson<|message|>",
        ),
        prose=False,
    ),
    # Nothing marks these but the tool's name, so other JSON stays text.
    Calls(('{"name": "NAME"', "<|python_tag|>"), _BARE, "}", separator=None, aliases=("<|python_tag|>" + _BARE,)),
)


def layout_of(template: str) -> Layout:
    """Read off the template's source, so that a chat without tools renders no probe."""
    return next((layout for sign, layout in _LAYOUTS if sign in template), Layout())
