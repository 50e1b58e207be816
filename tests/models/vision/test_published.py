"""The real SmolVLM."""

from contextlib import closing

import torch
import transformers
from PIL import Image, ImageDraw

import plait
from plait.backends.cpu.backend import CpuBackend
from plait.backends.cpu.encode import encoded
from plait.convert import convert
from plait.quant.layouts import F32
from plait.runtime.stages import Runner
from tests.models.running import TOLERANCE
from tests.models.vision.seeing import Seer
from tests.tiny import nmse

NAME = "HuggingFaceTB/SmolVLM-256M-Instruct"


def sign(width, height):
    image = Image.new("RGB", (width, height), "white")
    ImageDraw.Draw(image).text((width / 2, height / 2), "FRESH BREAD", "black", anchor="mm", font_size=width / 8)
    return image


def test_a_tile_matches_transformers(published):
    folder, image = published(NAME).path, sign(512, 512)
    model = transformers.AutoModel.from_pretrained(folder, dtype=torch.float32)
    processor = transformers.Idefics3ImageProcessorPil.from_pretrained(
        folder, do_image_splitting=False, do_resize=False
    )
    with torch.no_grad():
        pixels = processor([image], return_tensors="pt")["pixel_values"][0]
        expected = model.connector(model.vision_model(pixels).last_hidden_state)[0]
    # Some CPUs round activations to BF16 for weights of that type.
    encoder = Seer(folder, lambda matrix: encoded(matrix, F32)).encoder
    with closing(CpuBackend(threads=2)) as backend:
        assert nmse(encoder.encode(image, Runner(backend)), expected) <= TOLERANCE


def test_it_reads_a_sign_from_the_converted_pair(published, tmp_path):
    folder, image = published(NAME).path, sign(800, 200)
    question = {"type": "text", "text": "What does the sign say?"}
    messages = [{"role": "user", "content": [{"type": "image", "image": image}, question]}]
    with plait.load(convert(folder, tmp_path / "m.gguf", "Q8_0").files[0], quiet=True) as model:
        reply = model.chat(messages, max_tokens=16, temperature=0)
    assert "fresh bread" in reply.text.lower()
    resizer, tokenizer = (
        kind.from_pretrained(folder) for kind in (transformers.Idefics3ImageProcessorPil, transformers.AutoTokenizer)
    )
    prompt = f"<|im_start|>User:<image>{question['text']}<end_of_utterance>\nAssistant:"
    expected = transformers.Idefics3Processor(resizer, tokenizer, image_seq_len=64)(text=prompt, images=[image])
    assert reply.usage.prompt_tokens == len(expected["input_ids"][0])
