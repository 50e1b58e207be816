"""A prompt with pictures, as plait's encoders lay it out and as transformers does."""

import numpy as np
from PIL import Image

from plait.backends.cpu.backend import CpuBackend
from plait.batch import token_positions
from plait.formats import open_checkpoint
from plait.models import describe
from plait.models.vision.description import find_vision
from plait.runtime.stages import Runner
from plait.text.tokenizer import Tokenizer
from tests.models.running import batch, running

# What stands for an image row among token ids.
ROW = -1


def picture(width, height, seed=0):
    """Blobs of colour, with noise."""
    random = np.random.default_rng(seed)
    blobs = Image.fromarray(random.integers(0, 200, (4, 5, 3), np.uint8)).resize((width, height), 2)
    return Image.fromarray(np.asarray(blobs) + random.integers(0, 56, (height, width, 3), np.uint8))


class Seer:
    """A model and its encoder."""

    def __init__(self, path, recode=None):
        checkpoint = open_checkpoint(path)
        self.description = describe(checkpoint)
        self.vision = find_vision(checkpoint, self.description, recode=recode)
        self.family, self.encoder = self.vision.family, self.vision.encoder
        self.tokenizer = Tokenizer.from_gguf(checkpoint.metadata) if path.is_file() else Tokenizer.from_folder(path)

    def prompt(self, count):
        slot = self.family.placeholder.join(self.family.frame)
        return "in the" + "".join(f"{slot} a thing {number}\n" for number in range(count))

    def rows(self, image, threads=2):
        """Each tile's rows."""
        backend = CpuBackend(threads=threads)
        try:
            run = Runner(backend)
            return [self.encoder.encode(tile, run) for tile in self.encoder.tiles(image)]
        finally:
            backend.close()

    def spans(self, images):
        """The arguments of `Batch.add` for each part of the prompt."""
        text, *following = self.prompt(len(images)).split(self.family.placeholder)
        spans, position = [], 0

        def add_text():
            nonlocal text, position
            if ids := self.tokenizer.encode(text, add_special=False):
                spans.append({"tokens": ids, "positions": token_positions(position + np.arange(len(ids)))})
            text, position = "", position + len(ids)

        for number, (image, after) in enumerate(zip(images, following, strict=True)):
            tiles = self.rows(image)
            for piece in self.vision.layout(*image.size, number):
                if isinstance(piece, str):
                    text += piece
                    continue
                add_text()
                rows, positions = tiles.pop(0), token_positions(position + np.arange(piece.cells))
                assert rows.shape == (piece.cells, self.description.input_width)
                if (offsets := self.family.offsets(piece)) is not None:
                    positions = offsets + token_positions([position])
                spans.append({"embeddings": rows, "positions": positions, "causal": not self.family.bidirectional})
                position = positions.max() + 1
            assert not tiles
            text += after
        add_text()
        return spans

    def logits(self, spans):
        with running(self.description) as context:
            return context.decode(batch(*spans)).logits


def layout(spans):
    return [token for span in spans for token in span.get("tokens") or [ROW] * len(span["embeddings"])]


def reference(tiny, prompt, images):
    """transformers' token ids, the positions [rows, axes] that reach its rotary embedding, and its logits."""
    inputs = tiny.processor(text=[prompt], images=[images], return_tensors="pt", add_special_tokens=False)
    if tiny.model.config.model_type == "gemma4_unified":
        # Called directly, this model lets every layer see ahead. These are the masks that it generates with.
        rows, kinds = tiny.model.get_input_embeddings()(inputs["input_ids"]), inputs["mm_token_type_ids"]
        masks = tiny.model.create_masks_for_generate(tiny.model.config, rows, None, None, None, kinds)
        inputs = {**inputs, "attention_mask": masks}
    seen = []
    rotary = tiny.model.get_decoder().rotary_emb
    with rotary.register_forward_pre_hook(
        lambda _, given, named: seen.append(named.get("position_ids", given[1:2] and given[1])), with_kwargs=True
    ):
        logits = tiny.model(**inputs).logits[0]
    ids = inputs["input_ids"][0].numpy()
    config = tiny.model.config
    # Gemma 3n's encoder gives the closing marker's row too.
    closing = [config.eoi_token_id] if config.model_type == "gemma3n" else []
    ids = np.where(np.isin(ids, [config.image_token_id, *closing]), ROW, ids)
    return ids.tolist(), seen[0].reshape(-1, len(ids)).T.numpy(), logits
