"""`plait tokenize`: a text's token ids."""

import json
from argparse import Namespace

from plait.cli.parser import Parser, UsageError, refuse_words
from plait.cli.terminal import read_input


def configure(parser: Parser) -> None:
    parser.takes("[TEXT]")
    parser.epilog = "Without TEXT, standard input is read exactly as it is. The ids are printed as a JSON list."
    add = parser.add_argument
    add("-p", "--prompt", metavar="TEXT", help="the text, as a flag")
    add("-f", "--file", help="read the text from a file")
    add("--no-bos", action="store_true", help="add no tokens, such as BOS, round the text")
    add("--no-parse-special", action="store_true", help="read control markers as plain text")


def execute(args: Namespace) -> None:
    from plait.api import read_tokenizer
    from plait.formats import open_checkpoint

    typed = args.words if args.prompt is None else [args.prompt, *args.words]
    refuse_words(typed[1:])
    if typed and args.file:
        raise UsageError("give a text or a file, not both")
    tokenizer = read_tokenizer(open_checkpoint(args.model, weights=False))
    text = typed[0] if typed else read_input(args.file, verbatim=True)
    print(json.dumps(tokenizer.encode(text, add_special=not args.no_bos, parse_special=not args.no_parse_special)))
