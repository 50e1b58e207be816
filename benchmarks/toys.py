"""Models so small that the Python round them is nearly all that they cost, and a way to time it."""

import time
from collections.abc import Callable
from pathlib import Path

from random_weights import metadata_for
from shapes import Shapes, attention, ffn, head_settings, norms, tensor

from plait.formats import open_checkpoint
from plait.formats.gguf_writer import write_gguf

WIDTH, HEADS = 64, (2, 1, 32)
CONTEXT = 65536
TEMPLATE = (
    "{{ bos_token }}{% for message in messages %}{{ message.role + ':\n' + message.content | trim }}{{ eos_token }}"
    "{% endfor %}{% if add_generation_prompt %}assistant:\n{% endif %}"
)
KINDS = ("dense", "windowed", "hybrid")


def _design(kind: str) -> tuple[str, list[Shapes], dict]:
    """The architecture, its layers and its settings."""
    full = attention(WIDTH, *HEADS) | ffn(WIDTH, WIDTH) | norms(32, "attn_q", "attn_k")
    if kind == "dense":
        return "qwen3", [full | norms(WIDTH, "attn", "ffn")], {}
    if kind == "windowed":
        layer = full | norms(WIDTH, "attn", "post_attention", "ffn", "post_ffw")
        return "gemma3", [layer] * 2, {"attention.sliding_window": 512, "attention.sliding_window_pattern": 2}
    common = norms(WIDTH, "attn", "post_attention")
    recurrent = {"attn_qkv": (3 * 64, WIDTH), "attn_gate": (64, WIDTH), "ssm_conv1d": (3 * 64, 4)}
    recurrent |= {"ssm_alpha": (2, WIDTH), "ssm_beta": (2, WIDTH), "ssm_a": (2,), "ssm_dt.bias": (2,)}
    recurrent |= {"ssm_norm": (32,), "ssm_out": (WIDTH, 64)}
    settings = {"full_attention_interval": 2, "rope.dimension_count": 16, "rope.dimension_sections": [3, 3, 2, 0]}
    sizes = {"conv_kernel": 4, "state_size": 32, "group_count": 2, "time_step_rank": 2, "inner_size": 64}
    layers = [common | ffn(WIDTH, WIDTH) | recurrent, common | full | {"attn_q": (2 * 64, WIDTH)}]
    return "qwen35", layers, settings | {f"ssm.{name}": size for name, size in sizes.items()}


def toy(folder: str, kind: str = "dense", vocabulary: Path | None = None) -> Path:
    """Writes a model with the tokenizer of another GGUF file, or with 512 made-up tokens."""
    architecture, layers, settings = _design(kind)
    settings |= head_settings(*HEADS) | {"block_count": len(layers), "context_length": CONTEXT}
    settings |= {"embedding_length": WIDTH, "feed_forward_length": WIDTH, "attention.layer_norm_rms_epsilon": 1e-6}
    metadata = metadata_for(architecture, settings, 512)
    if vocabulary:
        metadata = {key: value for key, value in metadata.items() if not key.startswith("tokenizer.")}
        metadata |= {key: value for key, value in open_checkpoint(vocabulary).metadata.items() if "tokenizer." in key}
    metadata["tokenizer.chat_template"] = TEMPLATE
    sizes = {"token_embd": (len(metadata["tokenizer.ggml.tokens"]), WIDTH), "output_norm": (WIDTH,)}
    sizes |= {f"blk.{index}.{name}": size for index, layer in enumerate(layers) for name, size in layer.items()}
    tensors = [tensor(name, size, "Q4_K_M", more_bits=True) for name, size in sizes.items()]
    path = Path(folder, f"{kind}.gguf")
    write_gguf(path, metadata, {made.name: made for made in tensors})
    return path


def least(work: Callable[[], object], repeats: int = 3, clock: Callable[[], float] = time.process_time) -> float:
    """Milliseconds of the quickest run. The default clock adds up all the process's threads."""
    times = []
    for _ in range(repeats):
        start = clock()
        work()
        times.append(clock() - start)
    return min(times) * 1000


def row(name: str, *cells: float | str | None) -> None:
    texts = [
        "" if cell is None else cell if isinstance(cell, str) else f"{cell:.{3 if cell < 1 else 2 * (cell < 20)}f}"
        for cell in cells
    ]
    print(f"{name:52}", *(f"{text:>10}" for text in texts), flush=True)
