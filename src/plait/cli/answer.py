"""Showing an answer as it is made."""

from typing import TYPE_CHECKING

from plait.cli.terminal import write

if TYPE_CHECKING:
    from plait.engine.results import Reply
    from plait.engine.waiting import Stream


def show(stream: "Stream") -> None:
    """Writes the pieces, and ends the line even if it is interrupted."""
    last = ""
    try:
        with stream:
            for piece in stream:
                write(piece.text)
                last = piece.text or last
    finally:
        if not last.endswith("\n"):
            write("\n")


def summary(reply: "Reply") -> str:
    usage = reply.usage
    cached = f" ({usage.cached_tokens} cached)" if usage.cached_tokens else ""
    ending = {"length": "; stopped at the token limit", "cancelled": "; stopped"}.get(reply.finish_reason or "", "")
    return (
        f"[prompt: {usage.prompt_tokens} tokens{cached}, {reply.prompt_rate:.0f}/s; "
        f"answer: {usage.output_tokens} tokens, {reply.output_rate:.1f}/s{ending}]"
    )
