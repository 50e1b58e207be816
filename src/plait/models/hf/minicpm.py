"""MiniCPM-V's checkpoints up to version 4.5, whose text side is a model of another family."""

from dataclasses import replace

from plait.models.hf.source import Source


def inside_minicpm(text: Source, version: float) -> Source:
    """The source that reads `text` from a checkpoint of this version."""
    return replace(
        text,
        model_type="minicpmv",
        prefix=r"llm\.(model\.)?",
        ignored=rf"(vpm|resampler)\..*|{text.ignored}",
        applies=lambda config: config.number("version", 0) == version,
    )
