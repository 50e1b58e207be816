"""`plait run`: one answer, or a chat."""

import json
import os
import re
import stat
import sys
import threading
from argparse import ArgumentTypeError, Namespace
from typing import Any

from plait.cli import adapters, loading, sampling
from plait.cli.answer import show, summary
from plait.cli.images import open_images
from plait.cli.parser import Parser, UsageError, refuse_words
from plait.cli.terminal import note, read_input, stdin_is_terminal
from plait.errors import FileError, TemplateError


def configure(parser: Parser) -> None:
    parser.takes("[PROMPT]")
    parser.epilog = "Piped input is added after the prompt. With neither, a chat starts."
    add = parser.add_argument_group("prompt").add_argument
    add("-p", "--prompt", metavar="TEXT", help="the prompt, as a flag")
    add("-f", "--file", help="read the prompt from a file")
    add("--image", action="append", default=[], metavar="FILE", help="a picture to put before the prompt; repeatable")
    add("-sys", "--system", "--system-prompt", metavar="TEXT", help="the system message")
    add("-sysf", "--system-prompt-file", metavar="FILE", help="read it from a file")
    add("-e", "--escape", action="store_true", help=r"read \n, \t and \\ in the prompt and -sys as escapes")
    add("--raw", "-no-cnv", "--no-conversation", action="store_true", help="continue the text, with no chat template")
    add("-i", "--interactive", "-cnv", "--conversation", action="store_true", help="go on chatting after the prompt")
    add("--chat-template-file", metavar="FILE", help="a Jinja template to use instead of the model's")
    add("--chat-template-kwargs", type=json_object, default={}, metavar="JSON", help="variables for the template")
    add("--think", action="store_const", const=True, help="switch thinking on, where the template can")
    add("--no-think", action="store_const", const=False, dest="think", help="switch it off")
    add("--reasoning-budget", type=int, default=-1, metavar="N", help="the most tokens to think for; -1 is no limit")
    sampling.add_flags(parser)
    loading.add_flags(parser)
    adapters.add_flags(parser)


def execute(args: Namespace) -> None:
    options = sampling.options(args)
    system = _unescaped(args.system, args)
    if args.system_prompt_file is not None:
        if system is not None:
            raise UsageError("give the system message with -sys or with -sysf, not both")
        system = read_input(args.system_prompt_file).rstrip("\n")
    messages = [] if system is None else [{"role": "system", "content": system}]
    template = None if args.chat_template_file is None else read_input(args.chat_template_file)
    variables = args.chat_template_kwargs | ({} if args.think is None else {"enable_thinking": args.think})
    if args.raw and (messages or variables or args.reasoning_budget != -1 or template is not None or args.interactive):
        raise UsageError("--raw uses no chat template, so it takes no system message, template options or -i")
    prompt = _prompt(args)
    if (args.interactive or prompt is None) and (args.raw or not stdin_is_terminal()):
        raise UsageError("a chat needs a terminal" if args.interactive else "give a prompt, or pipe one in")
    pictures = open_images(args.image)

    with loading.load(args, template) as model:
        options["adapters"] = adapters.load(model, args)
        if not args.raw:
            if model.description.generates and template is None and model.tokenizer.template is None:
                raise TemplateError(f"{model.name} has no chat template: use --raw, or --chat-template-file")
            options["chat_template_kwargs"] = variables
            options["reasoning_budget"] = None if args.reasoning_budget == -1 else args.reasoning_budget
        if args.interactive or prompt is None:
            from plait.cli.chat import Chat

            Chat(model, messages, options, quiet=args.quiet).run(prompt, pictures)
            return
        if args.raw:
            stream = model.generate([*pictures, prompt], stream=True, **options)
        else:
            stream = model.chat(
                [*messages, {"role": "user", "content": prompt, "images": pictures or None}], stream=True, **options
            )
        show(stream)
        if stream.reply.finish_reason == "context":
            note(f"plait: the answer is cut short, as the context of {model.context_size} tokens is full (see -c)")
        if not args.quiet:
            note(summary(stream.reply, model))


def _prompt(args: Namespace) -> str | None:
    """What was typed, then the file, then what was piped in."""
    typed = args.words if args.prompt is None else [args.prompt, *args.words]
    refuse_words(typed[1:])
    parts = [_unescaped(text, args) or "" for text in typed]
    if args.file is not None:
        if not (text := read_input(args.file)):
            raise FileError(f"{args.file} is empty")
        # As in llama.cpp, the newline that editors put at the end is no part of the prompt.
        parts.append(text.removesuffix("\n") if args.raw else text.rstrip("\n"))
    if not stdin_is_terminal() and (piped := _piped_beside() if parts else read_input()):
        parts.append(piped if args.raw else piped.rstrip("\n"))
    return "\n\n".join(parts) if parts else None


def _piped_beside() -> str:
    """Input beside a prompt. A program that starts plait may leave it a socket or a pipe that it never closes."""
    try:
        mode = os.fstat(sys.stdin.fileno()).st_mode
    except (AttributeError, OSError):
        return ""
    if not (stat.S_ISFIFO(mode) or stat.S_ISREG(mode)):
        return ""
    hint = threading.Timer(2, note, [f"plait: waiting for piped input; if there is none, add < {os.devnull}"])
    hint.start()
    try:
        return read_input()
    finally:
        hint.cancel()


def _unescaped(text: str | None, args: Namespace) -> str | None:
    if text is None or not args.escape:
        return text
    return re.sub(r"\\([nrt\\'\"])", lambda match: {"n": "\n", "r": "\r", "t": "\t"}.get(match[1], match[1]), text)


def json_object(text: str) -> dict[str, Any]:
    try:
        value = json.loads(text)
    except (ValueError, RecursionError):
        value = None
    if not isinstance(value, dict):
        raise ArgumentTypeError('this must be a JSON object, such as {"enable_thinking": false}')
    return value
