"""What lets a stand-in be saved under its publisher's names, and be shown pictures."""

import json
from pathlib import Path

import numpy as np
import torch
from safetensors.torch import save_file


def write_json(folder, name, values):
    (Path(folder) / name).write_text(json.dumps(values))


def normalised(image, mean, std):
    """[3, height, width]"""
    return torch.tensor((np.asarray(image) / 255 - mean) / std, dtype=torch.float32).permute(2, 0, 1)


class Published:
    """Goes before a class of transformers. `published` gives a folder's config and tensors; `see`, a tile's rows."""

    def save_pretrained(self, folder, **_):
        config, tensors = self.published(self.config.to_diff_dict(), self.state_dict())
        Path(folder).mkdir(parents=True, exist_ok=True)
        write_json(folder, "config.json", config)
        save_file({name: x.contiguous().clone() for name, x in tensors.items()}, Path(folder) / "model.safetensors")

    def forward(self, input_ids, tiles=(), **inputs):
        def insert(module, _, rows):
            if tiles:
                rows[input_ids == self.config.image_token_id] = torch.cat([self.see(tile) for tile in tiles])

        with self.get_input_embeddings().register_forward_hook(insert):
            return super().forward(input_ids, **inputs)


class Processor:
    """`prepare` takes a picture and its number, and gives the text that replaces `placeholder`, and the tiles."""

    def __init__(self, tokenizer, placeholder, prepare, settings=None):
        self.tokenizer, self.placeholder, self.prepare, self.settings = tokenizer, placeholder, prepare, settings
        self.image_processor = self

    def save_pretrained(self, folder):
        if self.settings:
            write_json(folder, "preprocessor_config.json", self.settings)

    def __call__(self, text, images, **options):
        (prompt, *rest), tiles = text[0].split(self.placeholder), []
        for number, (image, after) in enumerate(zip(images[0], rest, strict=True)):
            expanded, own = self.prepare(image, number)
            prompt, tiles = prompt + expanded + after, tiles + own
        return {"input_ids": self.tokenizer(prompt, **options)["input_ids"], "tiles": tiles}
