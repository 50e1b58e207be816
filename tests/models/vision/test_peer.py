"""llama.cpp runs the pairs of files that we write, which shows that we read its mmproj files as it means them."""

from contextlib import closing

import numpy as np
import pytest

from plait.convert import convert
from tests.models.running import TOLERANCE
from tests.models.vision.seeing import Seer, picture
from tests.tiny import VISION, nmse

pytestmark = pytest.mark.peer


@pytest.mark.parametrize(("kind", "bound"), [("F32", TOLERANCE), ("F16", TOLERANCE), ("Q8_0", 5e-3)])
@pytest.mark.parametrize("name", [name for name, recipe in VISION.items() if recipe.in_peer])
def test_llama_cpp_reads_a_picture_with_our_files(tiny, tmp_path, name, kind, bound):
    from benchmarks.peer import SeeingPeer

    files, recipe = convert(tiny(name).folder, tmp_path / "model.gguf", kind).files, VISION[name]
    seer, image = Seer(tiny(name).folder), picture(*(recipe.peer_size or recipe.sizes[0]))
    with closing(SeeingPeer(*files, threads=1, size=1024)) as llama:
        assert np.isfinite(llama.read(f"the {llama.marker} in", image)[1]).all()
        if recipe.peer_size:
            ours = np.concatenate(seer.rows(image))
            # Gemma 3n's last row is its closing marker, which llama.cpp takes from the model's table.
            ours = ours[:-1] if seer.family.projector == "gemma3nv" else ours
            assert nmse(np.concatenate(llama.rows(image, seer.encoder.width)), ours) <= bound
