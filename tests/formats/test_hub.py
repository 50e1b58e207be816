"""Hub names, with the client's calls replaced by ones that copy from a local folder."""

import shutil
import subprocess
import sys
from fnmatch import fnmatch
from types import SimpleNamespace

import huggingface_hub
import pytest

from plait.errors import FileError, UnsupportedError
from plait.formats import open_checkpoint
from plait.formats.selection import select
from plait.models import recognise

GGUFS = [
    "README.md",
    "config.json",
    "M-BF16.gguf",
    "M-F16.gguf",
    "mmproj-M-F16.gguf",
    "m.q4_k_m.GGUF",
    "M-UD-Q4_K_M.gguf",
    "M-Q4_0.gguf",
    "M-Q4_0_4_4.gguf",
    "Q8_0/M-Q8_0-00002-of-00002.gguf",
    "Q8_0/M-Q8_0-00001-of-00002.gguf",
]


@pytest.mark.parametrize(
    ("tag", "expected"),
    [
        (None, ["m.q4_k_m.GGUF"]),
        ("f16", ["M-F16.gguf"]),
        ("Q4_0", ["M-Q4_0.gguf"]),
        ("UD-Q4_K_M", ["M-UD-Q4_K_M.gguf"]),
        ("M-BF16.gguf", ["M-BF16.gguf"]),
        ("Q8_0", sorted(GGUFS[-2:])),
    ],
)
def test_a_tag_picks_a_gguf(tag, expected):
    assert select("org/repo", GGUFS, tag) == expected


@pytest.mark.parametrize(
    ("files", "tag", "cause"),
    [
        (GGUFS, "Q5_K_M", "name one of M-BF16.gguf, M-F16.gguf"),
        (["a-Q4_K_M.gguf", "other-Q4_K_M.gguf"], None, "several GGUF files"),
        (["config.json", "model.safetensors"], "Q8_0", "no GGUF file"),
        (["README.md"], None, "no config.json"),
        (["config.json", "pytorch_model.bin"], None, "pickled"),
    ],
)
def test_a_choice_that_is_not_clear_is_refused(files, tag, cause):
    with pytest.raises((FileError, UnsupportedError), match=cause):
        select("org/repo", files, tag)


@pytest.fixture
def hub(tiny, tmp_path, monkeypatch):
    remote = shutil.copytree(tiny("llama").folder, tmp_path / "remote")
    shutil.copy(tiny("llama").gguf, remote / "m[1]-F32.gguf")
    for name in ("pytorch_model.bin", "modeling.py", "consolidated.safetensors"):
        (remote / name).write_text("not needed")
    state = SimpleNamespace(online=True, fetched=[], remote=remote, home=tmp_path / "cache" / "models--org--repo")

    def model_info(repo, timeout):
        if not state.online:
            raise ConnectionError("the network is down\nand more")
        return SimpleNamespace(sha="abc", siblings=[SimpleNamespace(rfilename=path.name) for path in remote.iterdir()])

    def snapshot_download(repo, allow_patterns, cache_dir):
        snapshot = cache_dir / state.home.name / "snapshots" / "abc"
        for place in (snapshot, state.home / "refs"):
            place.mkdir(parents=True, exist_ok=True)
        (state.home / "refs" / "main").write_text("abc")
        for path in remote.iterdir():
            if any(fnmatch(path.name, pattern) for pattern in allow_patterns):
                state.fetched.append(shutil.copy(path, snapshot / path.name).name)
        return str(snapshot)

    monkeypatch.setenv("HF_HUB_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", lambda repo, name, cache_dir: remote / name)
    monkeypatch.setattr(huggingface_hub, "model_info", model_info)
    monkeypatch.setattr(huggingface_hub, "snapshot_download", snapshot_download)
    return state


def test_only_the_needed_files_are_fetched(hub):
    assert open_checkpoint("org/repo:f32").kind == "gguf"
    assert hub.fetched == ["m[1]-F32.gguf"]
    assert not open_checkpoint("org/repo", weights=False).tensors
    assert "tokenizer.json" in hub.fetched and "model.safetensors" not in hub.fetched
    checkpoint = open_checkpoint("https://huggingface.co/org/repo")
    assert (checkpoint.kind, checkpoint.name) == ("hf", "org/repo") and checkpoint.tensors
    assert not {"pytorch_model.bin", "modeling.py", "consolidated.safetensors"} & set(hub.fetched)


def test_an_unsupported_model_is_refused_before_its_weights_are_fetched(hub):
    config = hub.remote / "config.json"
    config.write_text(config.read_text().replace('"llama"', '"mamba"'))
    with pytest.raises(UnsupportedError, match=r"org/repo: .*'mamba'"):
        open_checkpoint("org/repo", screen=recognise)
    assert not hub.fetched
    config.write_text(config.read_text().replace('"mamba"', '"llama"'))
    assert open_checkpoint("org/repo", screen=recognise).tensors


def test_a_cached_model_opens_without_the_client(hub):
    open_checkpoint("org/repo")
    script = (
        "import sys; sys.modules.update(huggingface_hub=None, gguf=None, torch=None)\n"
        "from plait.formats import open_checkpoint; from plait.models import describe\n"
        "print(describe(open_checkpoint('org/repo')).architecture)"
    )
    assert subprocess.run([sys.executable, "-c", script], capture_output=True, text=True).stdout == "llama\n"


def test_offline_what_another_program_cached_is_used(hub):
    open_checkpoint("org/repo")
    (hub.home / "plait-listing.json").unlink()
    hub.online = False
    assert open_checkpoint("org/repo").tensors


def test_an_interrupted_download_is_finished_or_reported(hub):
    weights = open_checkpoint("org/repo", weights=False).path / "model.safetensors"
    hub.online = False
    with pytest.raises(FileError, match=r"org/repo .* could not be downloaded: the network is down$"):
        open_checkpoint("org/repo")
    hub.online = True
    assert open_checkpoint("org/repo").tensors and weights.exists()


def test_a_first_download_that_breaks_is_not_taken_for_the_model(hub, monkeypatch):
    whole = huggingface_hub.snapshot_download

    def broken(repo, allow_patterns, cache_dir):
        whole(repo, ["config.json", "model.safetensors"], cache_dir)
        raise ConnectionError("the line dropped")

    monkeypatch.setattr(huggingface_hub, "snapshot_download", broken)
    with pytest.raises(FileError, match="could not be downloaded: the line dropped"):
        open_checkpoint("org/repo")
    hub.online = False
    with pytest.raises(FileError, match="could not be downloaded: the network is down"):
        open_checkpoint("org/repo")
    hub.online = True
    monkeypatch.setattr(huggingface_hub, "snapshot_download", whole)
    assert (open_checkpoint("org/repo").path / "tokenizer.json").exists()
