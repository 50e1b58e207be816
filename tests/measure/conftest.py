import shutil
import subprocess

import pytest

TEXT = "".join(
    f"In the year {17 * n}, a {word} was there.\n" for n, word in enumerate(["cat", "café", "<|im_end|>"] * 4)
)


@pytest.fixture
def text_file(tmp_path):
    (path := tmp_path / "my text.txt").write_bytes(TEXT.encode())
    return path


@pytest.fixture
def peer_tool():
    """Runs one of llama.cpp's programs, and gives all that it printed."""

    def run(name, *arguments):
        if not (program := shutil.which(name)):
            pytest.skip(f"{name} is not on the PATH")
        done = subprocess.run([program, *map(str, arguments)], capture_output=True, check=False)
        output = (done.stdout + done.stderr).decode(errors="replace")
        assert done.returncode == 0, output
        return output

    return run
