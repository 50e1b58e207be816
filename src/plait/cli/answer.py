"""Showing an answer as it is made."""

from typing import TYPE_CHECKING

from plait.cli.terminal import aside, note, write

if TYPE_CHECKING:
    from plait.api import Model
    from plait.engine.results import Reply
    from plait.engine.waiting import Stream


def show(stream: "Stream") -> None:
    """Writes the pieces, and ends the line even if it is interrupted. Reasoning goes to stderr."""
    last, thinking = "", False
    try:
        with stream:
            for piece in stream:
                if piece.reasoning:
                    aside(piece.reasoning)
                    thinking = True
                if piece.text and thinking:
                    note("\n")
                    thinking = False
                write(piece.text)
                last = piece.text or last
    finally:
        if thinking:
            note("")
        if not last.endswith("\n"):
            write("\n")


def summary(reply: "Reply", model: "Model") -> str:
    usage = reply.usage
    counts = {"of images": usage.image_tokens, "cached": usage.cached_tokens}
    detail = ", ".join(f"{count} {kind}" for kind, count in counts.items() if count)
    ending = {"length": "; stopped at the token limit", "cancelled": "; stopped"}.get(reply.finish_reason or "", "")
    caches = "".join(
        f"; expert cache on {cache.tier}: {cache.budget / 2**20:,.0f} MiB, {cache.hit_rate:.0%} hits"
        for cache in model.backend.expert_caches
    )
    guesses = f"; {usage.accepted_tokens} of {usage.drafted_tokens} guesses accepted" if usage.drafted_tokens else ""
    return (
        f"[prompt: {usage.prompt_tokens} tokens{detail and f' ({detail})'}, {reply.prompt_rate:.0f}/s; "
        f"answer: {usage.output_tokens} tokens, {reply.output_rate:.1f}/s{guesses}{caches}{ending}]"
    )
