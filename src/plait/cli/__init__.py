"""The `plait` command. Each subcommand is a module with `configure(parser)` and `execute(args)`."""

import os
import sys
import warnings
from collections.abc import Sequence
from importlib import import_module
from types import MappingProxyType

from plait.cli.parser import Parser, UsageError
from plait.cli.terminal import discard_output, note, use_utf8
from plait.errors import PlaitError

COMMANDS = MappingProxyType(
    {
        "run": "answer a prompt, or chat",
        "serve": "answer HTTP requests, as llama-server does",
        "embed": "turn texts into vectors, or score them for a query",
        "tokenize": "print a text's token ids",
        "inspect": "describe a model",
        "convert": "write a model as a GGUF file, quantized or not",
        "imatrix": "gather an importance matrix, for quantizing",
        "perplexity": "score a model on a text, or against a base model",
        "bench": "measure prompt and generation speed",
    }
)


def main(arguments: Sequence[str] | None = None) -> int:
    """Runs a command and returns its exit status."""
    # Nothing here needs BLAS's threads, which take time to start and spin when idle.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    # A damaged picture gets one line of ours, and damaged metadata none.
    warnings.filterwarnings("ignore", module=r"PIL\.")
    use_utf8()
    try:
        _dispatch(list(sys.argv[1:] if arguments is None else arguments))
        sys.stdout.flush()
    except PlaitError as error:
        note(f"plait: error: {' '.join(str(error).splitlines())}")
        return 2 if isinstance(error, UsageError) else 1
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:
        discard_output()
        return 141
    except OSError as error:  # such as a full disk behind stdout
        note(f"plait: error: {error}")
        discard_output()
        return 1
    except MemoryError:
        note("plait: error: out of memory")
        return 1
    return 0


def _dispatch(arguments: list[str]) -> None:
    name = arguments[0] if arguments else "--help"
    if name in ("-h", "--help", "help"):
        commands = "".join(f"  {command:<12}{summary}\n" for command, summary in COMMANDS.items())
        print(f"usage: plait COMMAND MODEL ...\n\n{commands}\n`plait COMMAND --help` lists a command's flags.")
    elif name == "--version":
        from importlib.metadata import version

        print(f"plait {version('plait')}")
    elif name in COMMANDS:
        # Only the command that is wanted is imported, to keep start-up short.
        command = import_module(f"plait.cli.{name}")
        parser = Parser(f"plait {name}", COMMANDS[name])
        command.configure(parser)
        command.execute(parser.read(arguments[1:]))
    else:
        raise UsageError(f"there is no command {name!r}; the commands are {', '.join(COMMANDS)}")
