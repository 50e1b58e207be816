"""Checks and times the CUDA backend on random weights in the shape of Llama-3.1-8B Q4_K_M. It needs no network.

transformers gets the same weights, unpacked by the gguf package: in float32 as the reference, which takes 33 GB of
the GPU's memory, and in bfloat16 as the peer. `--layers` makes the model fit a smaller card.

python benchmarks/gpu.py [--layers 32] [--no-peer] [--tests]
python benchmarks/gpu.py MODEL...    times these instead, and checks them against the CPU
"""

import argparse
import statistics
import subprocess
import sys
import tempfile
import time
import zlib
from pathlib import Path

import gguf
import numpy as np
import torch
from random_weights import CYCLE, LLAMA_8B, Llama, cycle

import plait
from plait.formats.gguf_writer import write_gguf
from plait.quant.layouts import Q4_K, Q6_K
from plait.quant.tensor import Tensor

TOLERANCE = 1e-4
STEPS = 128
# Prompts draw on this many tokens, which any model has.
PROMPT_TOKENS = 30000
# What is timed: sequences, and the tokens in each prompt.
LOADS = ((1, 512), (8, 128), (32, 128), (1, 4096))
# GGUF's names for a layer's matrices, and transformers'.
MATRICES = {
    "attn_q": "self_attn.q_proj",
    "attn_k": "self_attn.k_proj",
    "attn_v": "self_attn.v_proj",
    "attn_output": "self_attn.o_proj",
    "ffn_gate": "mlp.gate_proj",
    "ffn_up": "mlp.up_proj",
    "ffn_down": "mlp.down_proj",
}


def peer(tensors: dict[str, Tensor], shape: Llama) -> torch.nn.Module:
    import transformers

    config = transformers.LlamaConfig(
        vocab_size=shape.vocab,
        hidden_size=shape.width,
        intermediate_size=shape.inner,
        num_hidden_layers=shape.layers,
        num_attention_heads=shape.heads,
        num_key_value_heads=shape.key_heads,
        max_position_embeddings=8192,
        rms_norm_eps=shape.eps,
        rope_parameters={"rope_type": "default", "rope_theta": shape.rope_base},
    )
    with torch.device("cuda"):
        model = transformers.LlamaForCausalLM(config).eval().requires_grad_(False)
    values = {
        layout: torch.from_numpy(gguf.quants.dequantize(cycle(layout), layout.ggml_type)).cuda()
        for layout in (Q4_K, Q6_K)
    }
    names = {"token_embd": "model.embed_tokens", "output": "lm_head"}
    for i in range(shape.layers):
        names |= {f"blk.{i}.{part}": f"model.layers.{i}.{to}" for part, to in MATRICES.items()}
    for ours, theirs in names.items():
        tensor, weight = tensors[f"{ours}.weight"], model.get_parameter(f"{theirs}.weight")
        picked = (zlib.crc32(tensor.name.encode()) + torch.arange(weight.numel() // 256, device="cuda")) % CYCLE
        found = values[tensor.layout][picked]
        if ours.endswith(("attn_q", "attn_k")):
            # GGUF rotates neighbouring columns, and transformers a head's halves.
            found = found.view(-1, shape.width // shape.heads // 2, 2, shape.width).transpose(1, 2)
        weight.copy_(found.reshape(weight.shape))
    return model


def prompts(count: int, length: int, seed: int) -> list[list[int]]:
    return np.random.default_rng([count, length, seed]).integers(PROMPT_TOKENS, size=(count, length)).tolist()


def our_logits(model: plait.Model, ids: list[int]) -> np.ndarray:
    """A prompt, a short run and then single steps, so that each size of kernel and the replayed graph are checked."""
    context, found = model.context(size=1024, sequences=1), []
    for piece in np.split(ids, [160, 192, *range(193, len(ids))]):
        batch = plait.Batch()
        batch.add(piece, outputs="all")
        found.append(context.decode(batch).logits)
    context.close()
    return np.concatenate(found)


def our_seconds(model: plait.Model, ids: list[list[int]], count: int) -> float:
    start = time.perf_counter()
    replies = model.generate_many(ids, max_tokens=count, seed=0, ignore_eos=True)
    assert all(len(reply.tokens) == count for reply in replies)
    return time.perf_counter() - start


def peer_seconds(model: torch.nn.Module, ids: list[list[int]], count: int) -> float:
    start, given = time.perf_counter(), torch.tensor(ids, device="cuda")
    options = {"max_new_tokens": count, "min_new_tokens": count, "pad_token_id": 0}
    model.generate(given, attention_mask=torch.ones_like(given), **options).cpu()
    return time.perf_counter() - start


def rates(seconds, model, sequences: int, length: int, steps: int, rounds: int) -> str:
    """Tokens a second, reading and generating. Prompts are always new, so that no cache helps."""
    reading, whole = [], []
    for seed in range(rounds + 1):
        reading.append(seconds(model, prompts(sequences, length, 2 * seed), 1))
        whole.append(seconds(model, prompts(sequences, length, 2 * seed + 1), 1 + steps))
    # The first round compiles and captures.
    first, last = statistics.median(reading[1:]), statistics.median(whole[1:])
    read, written = sequences * length / first, sequences * steps / (last - first)
    return f"{sequences:2} x {length:4}: reading {read:7,.0f}, generating {written:6,.0f}"


def nmse(found: np.ndarray, expected: np.ndarray) -> float:
    return float(np.sum((found - expected) ** 2, dtype=np.float64) / np.sum(expected**2, dtype=np.float64))


def measure(path: str | Path, ids: list[int], loads: tuple[tuple[int, int], ...]) -> np.ndarray:
    """Print a model's rates, and return its logits for `ids`."""
    start = time.perf_counter()
    with plait.load(path, device="cuda", context_size=16384, quiet=True) as model:
        print(f"{torch.cuda.get_device_name()}: {model.name} loaded in {time.perf_counter() - start:.1f} s", flush=True)
        for sequences, length in loads:
            print("plait       ", rates(our_seconds, model, sequences, length, STEPS, 3), flush=True)
        return our_logits(model, ids)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("models", nargs="*")
    parser.add_argument("--layers", type=int, default=32)
    parser.add_argument("--no-peer", action="store_true", help="check against transformers, but do not time it")
    parser.add_argument("--tests", action="store_true", help="first run the tests marked gpu (with pytest-xdist)")
    args = parser.parse_args()
    if args.tests:
        tests = Path(__file__).parent.parent / "tests/backends/cuda"
        subprocess.run([sys.executable, "-m", "pytest", "-q", "-n", "8", tests], check=True)

    ids = prompts(1, 200, 0)[0]
    for name in args.models:
        ours = measure(name, ids, LOADS[::2])
        with plait.load(name, context_size=1024, quiet=True) as model:
            print(f"NMSE against the CPU, whose activations are 8-bit: {nmse(ours, our_logits(model, ids)):.1e}")
    if args.models:
        return

    shape = LLAMA_8B._replace(layers=args.layers)
    metadata, tensors = shape.contents()
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "random-Q4_K_M.gguf"
        write_gguf(path, metadata, tensors)
        ours = measure(path, ids, LOADS)

    reference, given = peer(tensors, shape), torch.tensor([ids], device="cuda")
    exact = reference(given).logits[0].cpu().numpy()
    rounded = reference.bfloat16()(given).logits[0].float().cpu().numpy()
    errors = [nmse(ours[rows], exact[rows]) for rows in (slice(160), slice(160, 192), slice(192, None))]
    print(f"NMSE against float32: plait {max(errors):.1e}, transformers in bfloat16 {nmse(rounded, exact):.1e}")
    for sequences, length in () if args.no_peer else LOADS:
        print("transformers", rates(peer_seconds, reference, sequences, length, STEPS // 4, 1), flush=True)
    if not all(error <= TOLERANCE for error in errors):
        raise SystemExit(f"the logits are wrong: NMSE {errors} for the prompt, the short run and the steps")


if __name__ == "__main__":
    main()
