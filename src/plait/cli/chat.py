"""The interactive chat of `plait run`."""

import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import TYPE_CHECKING, Any

from plait.cli.answer import show, summary
from plait.cli.images import typed_images
from plait.cli.terminal import note
from plait.errors import ContextLengthError, FileError, InputError, UnsupportedError

if TYPE_CHECKING:
    from plait.api import Model
    from plait.media.picture import Picture

_HELP = """Enter sends, and Alt-Enter starts a new line. Ctrl-C stops an answer.
/image  and a path: send that picture with the next message
/trim   forget the older half of the conversation
/clear  forget all of it
/exit   leave; so does Ctrl-D"""
_WAYS_ON = "/trim forgets the older half of the conversation, and /clear all of it."
_MISTAKES = (InputError, FileError, UnsupportedError)


class Chat:
    def __init__(
        self, model: "Model", opening: list[dict[str, str]], options: Mapping[str, Any], *, quiet: bool
    ) -> None:
        self._model = model
        self._opening = opening
        self._options = options
        self._quiet = quiet
        self.turns: list[tuple[dict[str, Any], str]] = []
        self._attached: list[Picture] = []  # for the next message
        # A message that did not fit, to be sent once there is room.
        self._waiting: dict[str, Any] | None = None

    def run(self, first: str | None, pictures: Sequence["Picture"] = ()) -> None:
        from prompt_toolkit import PromptSession
        from prompt_toolkit.key_binding import KeyBindings
        from prompt_toolkit.output import create_output

        self._attach(pictures)
        keys = KeyBindings()
        keys.add("escape", "enter")(lambda event: event.current_buffer.insert_text("\n"))
        session: PromptSession[str] = PromptSession(
            "> ", key_bindings=keys, prompt_continuation="  ", output=create_output(always_prefer_tty=True)
        )
        if not self._quiet:
            note(f"{self._model.name}, with a context of {self._model.context_size} tokens. /help lists the commands.")
        with suppress(EOFError):
            while True:
                with suppress(KeyboardInterrupt):
                    line, first = first or session.prompt(), None
                    if not self.handle(line):
                        return

    def handle(self, line: str) -> bool:
        """Acts on a command or answers a message. False means that the user is leaving."""
        command = line.strip().lower()
        if command in ("/exit", "/quit", "/bye"):
            return False
        if command == "/clear":
            self._attached = []
        if command in ("/trim", "/clear"):
            self._forget(len(self.turns) if command == "/clear" else (len(self.turns) + 1) // 2)
        elif re.match(r"/image\s", command):
            try:
                self._attach(typed_images(line.split(maxsplit=1)[1].strip()))
            except _MISTAKES as error:
                note(f"plait: error: {error}")
        elif re.fullmatch(r"/(\w+|\?)", command):
            note(_HELP)
        elif command:
            pictures, self._attached = self._attached, []
            self._answer({"role": "user", "content": line, **({"images": pictures} if pictures else {})})
        return True

    def _attach(self, pictures: Sequence["Picture"]) -> None:
        if pictures:
            self._model.check_images(pictures)
            self._attached += pictures
            count = len(self._attached)
            note(f"{count} {'picture goes' if count == 1 else 'pictures go'} with your next message.")

    def _forget(self, count: int) -> None:
        note(f"Forgot {count} of {len(self.turns)} exchanges.")
        del self.turns[:count]
        if self._waiting is not None:
            self._answer(self._waiting)

    def _answer(self, message: dict[str, Any]) -> None:
        messages: list[dict[str, Any]] = list(self._opening)
        for question, answer in self.turns:
            messages += question, {"role": "assistant", "content": answer}
        self._waiting = None
        try:
            stream = self._model.chat([*messages, message], stream=True, **self._options)
        except ContextLengthError as error:
            if self.turns:
                self._waiting = message
                note(f"The context is full: {error}.\n{_WAYS_ON} Your message is then sent again.")
            else:
                note(f"That message is too long: {error}. Shorten it, or start again with a larger -c.")
            return
        except _MISTAKES as error:
            note(f"plait: error: {error}")
            return
        with suppress(KeyboardInterrupt):
            show(stream)
        reply = stream.reply
        if reply.text:
            self.turns.append((message, reply.text))
        if reply.finish_reason == "context":
            note(f"The context is full, so the answer is cut short.\n{_WAYS_ON}")
        if not self._quiet:
            note(summary(reply, self._model) + "\n")
