"""llama.cpp through llama-cpp-python's low-level API, with llama.cpp's default parameters."""

import ctypes
import os
from collections.abc import Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path

import llama_cpp
import numpy as np
from llama_cpp import mtmd_cpp as mtmd


@llama_cpp.llama_log_callback
def _drop_log(level, text, data):
    pass


def silent_llama_cpp():
    llama_cpp.llama_log_set(_drop_log, ctypes.c_void_p())
    llama_cpp.llama_backend_init()
    return llama_cpp


class Peer:
    """A model and one context. `settings` are fields of `llama_context_params`."""

    def __init__(self, path: Path, threads: int, size: int, sequences: int = 1, **settings) -> None:
        llama = silent_llama_cpp()
        self.model = llama.llama_model_load_from_file(os.fsencode(path), llama.llama_model_default_params())
        if not self.model:
            raise RuntimeError(f"llama.cpp cannot load {path}")
        params = llama.llama_context_default_params()
        settings |= {"n_ctx": size, "n_seq_max": sequences, "n_threads": threads, "n_threads_batch": threads}
        settings["n_batch"] = max(params.n_batch, size)
        # A callback among them must live as long as the context.
        self._settings = settings
        for name, value in settings.items():
            setattr(params, name, value)
        self.context = llama.llama_init_from_model(self.model, params)
        if not self.context:
            raise RuntimeError(f"llama.cpp cannot make a context for {path}")
        self.vocab = llama.llama_model_get_vocab(self.model)
        self.vocab_size = llama.llama_vocab_n_tokens(self.vocab)
        self._batch = llama.llama_batch_init(size, 0, 1)
        self._lengths = [0] * sequences

    def run(self, spans: Mapping[int, Sequence[int]], outputs: str = "last") -> int:
        """Append tokens to sequences, and return the number of output rows."""
        batch, row = self._batch, 0
        for seq, tokens in spans.items():
            for index, token in enumerate(tokens):
                batch.token[row], batch.pos[row] = token, self._lengths[seq] + index
                batch.n_seq_id[row], batch.seq_id[row][0] = 1, seq
                batch.logits[row] = outputs == "all" or index == len(tokens) - 1
                row += 1
            self._lengths[seq] += len(tokens)
        batch.n_tokens = row
        if status := llama_cpp.llama_decode(self.context, batch):
            raise RuntimeError(f"llama_decode returned {status}")
        return row if outputs == "all" else len(spans)

    def run_embeddings(self, seq: int, rows: np.ndarray) -> None:
        """Append float32 rows to a sequence."""
        batch = llama_cpp.llama_batch_init(*rows.shape, 1)
        np.ctypeslib.as_array(batch.embd, rows.shape)[:] = rows
        for row in range(len(rows)):
            batch.pos[row], batch.logits[row] = self._lengths[seq] + row, row == len(rows) - 1
            batch.n_seq_id[row], batch.seq_id[row][0] = 1, seq
        batch.n_tokens = len(rows)
        status = llama_cpp.llama_decode(self.context, batch)
        llama_cpp.llama_batch_free(batch)
        if status:
            raise RuntimeError(f"llama_decode returned {status}")
        self._lengths[seq] += len(rows)

    def decode(self, spans: Mapping[int, Sequence[int]], outputs: str = "last") -> np.ndarray:
        """The logits, which are valid until the next call."""
        rows = self.run(spans, outputs)
        return np.ctypeslib.as_array(llama_cpp.llama_get_logits(self.context), (rows, self.vocab_size))

    def pooled(self, seq: int, width: int) -> np.ndarray:
        """A sequence's embedding or scores after `run`, in a context made with `embeddings=True`."""
        return np.ctypeslib.as_array(llama_cpp.llama_get_embeddings_seq(self.context, seq), (width,)).copy()

    def tokenize(self, text: str) -> list[int]:
        raw = text.encode()
        tokens = (llama_cpp.llama_token * (len(raw) + 8))()
        return tokens[: llama_cpp.llama_tokenize(self.vocab, raw, len(raw), tokens, len(tokens), True, True)]

    def truncate(self, seq: int, length: int) -> int:
        """Keep at most `length` rows, and say how many there are."""
        llama_cpp.llama_memory_seq_rm(llama_cpp.llama_get_memory(self.context), seq, length, -1)
        self._lengths[seq] = min(self._lengths[seq], length)
        return self._lengths[seq]

    def clear(self) -> None:
        if memory := llama_cpp.llama_get_memory(self.context):
            llama_cpp.llama_memory_clear(memory, False)
        self._lengths = [0] * len(self._lengths)

    def close(self) -> None:
        llama_cpp.llama_batch_free(self._batch)
        llama_cpp.llama_free(self.context)
        llama_cpp.llama_model_free(self.model)


class SeeingPeer(Peer):
    """A model and its mmproj file. In a prompt, `marker` stands for a picture."""

    def __init__(self, path: Path, mmproj: Path, threads: int, size: int, **settings) -> None:
        super().__init__(path, threads, size, **settings)
        mtmd.mtmd_helper_log_set(_drop_log, ctypes.c_void_p())
        params = mtmd.mtmd_context_params_default()
        params.n_threads, params.warmup, params.use_gpu = threads, False, False
        self.marker = mtmd.mtmd_default_marker().decode()
        self.encoder = mtmd.mtmd_init_from_file(os.fsencode(mmproj), self.model, params)
        if not self.encoder:
            raise RuntimeError(f"llama.cpp cannot load {mmproj}")

    @contextmanager
    def _chunks(self, prompt: str, image):
        pixels, raw = image.tobytes(), prompt.encode()
        bitmap = mtmd.mtmd_bitmap_init(*image.size, (ctypes.c_uint8 * len(pixels)).from_buffer_copy(pixels))
        chunks, text = mtmd.mtmd_input_chunks_init(), mtmd.mtmd_input_text(raw, len(raw), False, True)
        try:
            bitmaps = (mtmd.mtmd_bitmap_p_ctypes * 1)(bitmap)
            if status := mtmd.mtmd_tokenize(self.encoder, chunks, ctypes.byref(text), bitmaps, 1):
                raise RuntimeError(f"mtmd_tokenize returned {status}")
            yield chunks
        finally:
            mtmd.mtmd_input_chunks_free(chunks)
            mtmd.mtmd_bitmap_free(bitmap)

    def rows(self, image, width: int) -> list[np.ndarray]:
        """Each tile's rows."""
        tiles = []
        with self._chunks(self.marker, image) as chunks:
            for index in range(mtmd.mtmd_input_chunks_size(chunks)):
                chunk = mtmd.mtmd_input_chunks_get(chunks, index)
                if mtmd.mtmd_input_chunk_get_type(chunk) == mtmd.MTMD_INPUT_CHUNK_TYPE_IMAGE:
                    if status := mtmd.mtmd_encode_chunk(self.encoder, chunk):
                        raise RuntimeError(f"mtmd_encode_chunk returned {status}")
                    shape = (mtmd.mtmd_input_chunk_get_n_tokens(chunk), width)
                    tiles.append(np.ctypeslib.as_array(mtmd.mtmd_get_output_embd(self.encoder), shape).copy())
        return tiles

    def read(self, prompt: str, image) -> tuple[int, np.ndarray]:
        """The rows of a prompt with one picture, and the logits that follow it."""
        self.clear()
        with self._chunks(prompt, image) as chunks:
            size, end = llama_cpp.llama_n_batch(self.context), llama_cpp.llama_pos()
            if status := mtmd.mtmd_helper_eval_chunks(
                self.encoder, self.context, chunks, 0, 0, size, True, ctypes.byref(end)
            ):
                raise RuntimeError(f"mtmd_helper_eval_chunks returned {status}")
            logits = np.ctypeslib.as_array(llama_cpp.llama_get_logits_ith(self.context, -1), (self.vocab_size,))
            return mtmd.mtmd_helper_get_n_tokens(chunks), logits.copy()

    def close(self) -> None:
        mtmd.mtmd_free(self.encoder)
        super().close()
