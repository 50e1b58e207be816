"""llama.cpp's vision encoders, through libmtmd."""

import ctypes
import os
from contextlib import contextmanager
from pathlib import Path

import llama_cpp
import numpy as np
from llama_cpp import mtmd_cpp as mtmd

from benchmarks.peer import Peer, _drop_log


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
