"""OpenVINO GenAI on a GGUF file, with its default settings but for the threads."""

import sys
import time
from pathlib import Path

import numpy as np

# Importing OpenVINO reports itself over the network, unless this package is missing.
sys.modules["openvino_telemetry"] = None

import openvino  # noqa: E402
import openvino_genai  # noqa: E402


class OpenVino:
    """Building one raises RuntimeError or IndexError for a file that it cannot run."""

    def __init__(self, path: Path, threads: int) -> None:
        self._pipeline = openvino_genai.LLMPipeline(path, "CPU", INFERENCE_NUM_THREADS=threads)

    def turn(self, tokens: np.ndarray, prompt: int) -> tuple[float, float]:
        """As in decode.py, but it picks its own tokens, greedily. It caches prompts, so each must be new."""
        sequences, steps = len(tokens), tokens.shape[1] - prompt
        ids = np.ascontiguousarray(tokens[:, :prompt], np.int64)
        inputs = openvino_genai.TokenizedInputs(openvino.Tensor(ids), openvino.Tensor(np.ones_like(ids)))
        config = openvino_genai.GenerationConfig(max_new_tokens=steps + 1, ignore_eos=True)
        start = time.perf_counter()
        result = self._pipeline.generate(inputs, config)
        seconds, first = time.perf_counter() - start, result.perf_metrics.get_ttft().mean / 1e3
        if [len(answer) for answer in result.tokens] != [steps + 1] * sequences:
            raise SystemExit("OpenVINO stopped before its last token")
        return ids.size / first, sequences * steps / (seconds - first)
