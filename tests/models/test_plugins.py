"""The guide's package, laid out in a folder as an installer leaves it."""

import re
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest

import plait
from plait import plugin
from plait.convert import convert
from tests.recipes import rope
from tests.tiny import nmse, randomise

GUIDE = (Path(__file__).parents[2] / "docs" / "adding-a-family.md").read_text(encoding="utf-8")
CODE, PROJECT = (re.search(rf"```{kind}\n(.*?)```", GUIDE, re.DOTALL)[1] for kind in ("python", "toml"))
TOKENS = list(range(5, 45))


@pytest.fixture
def install(tmp_path, monkeypatch):
    modules = []

    def install(module="plait_ernie", code=CODE, name="ernie4_5"):
        project = tomllib.loads(PROJECT.replace("plait_ernie", module).replace("ernie4_5", name))["project"]
        site = tmp_path / module
        (info := site / f"{module}-{project['version']}.dist-info").mkdir(parents=True)
        (site / f"{module}.py").write_text(code)
        (info / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {module}\nVersion: {project['version']}\n")
        ((group, entries),) = project["entry-points"].items()
        (info / "entry_points.txt").write_text(f"[{group}]\n{name} = {entries[name]}\n")
        monkeypatch.syspath_prepend(site)
        modules.append(module)
        return site

    yield install
    for module in modules:
        sys.modules.pop(module, None)


@pytest.fixture(scope="module")
def ernie(tmp_path_factory, tiny):
    import transformers

    model = transformers.Ernie4_5ForCausalLM(transformers.Ernie4_5Config(**rope(), head_dim=32)).eval()
    randomise(model, 0)
    model.save_pretrained(folder := tmp_path_factory.mktemp("ernie"))
    transformers.AutoTokenizer.from_pretrained(tiny("llama").folder).save_pretrained(folder)
    return model, folder


def logits(source, adapter=None):
    with plait.load(source, threads=1, quiet=True) as model:
        batch = plait.Batch()
        batch.add(TOKENS, outputs="all", adapters=adapter and {model.load_adapter(adapter): 1.0})
        return model.context(64).decode(batch).logits


def test_the_guides_family_matches_transformers_and_converts(ernie, install, tmp_path):
    from types import SimpleNamespace

    import torch

    from tests.adapter_files import save_peft

    reference, folder = ernie
    with pytest.raises(plait.UnsupportedError, match="'ernie4_5' is not supported"):
        plait.load(folder)
    install()
    assert nmse(logits(folder), reference(torch.tensor([TOKENS])).logits[0]) < 1e-4
    convert(folder, tmp_path / "ernie.gguf", "F32")
    # A file names its architecture, so another plug-in's trouble is not its own.
    install("plait_broken", "1 / 0", "other")
    adapted = save_peft(SimpleNamespace(model=reference), tmp_path / "lora")
    assert nmse(logits(tmp_path / "ernie.gguf", tmp_path / "lora"), adapted(torch.tensor([TOKENS])).logits[0]) < 1e-4


@pytest.mark.parametrize(
    ("packages", "message"),
    [
        ([{"code": "import no_such_thing"}], r"ernie4_5 of plait_ernie cannot be imported \(ModuleNotFoundError"),
        ([{"code": "raise SystemExit('two\\nlines')"}], r"cannot be imported \(SystemExit: two lines\)"),
        ([{"code": "ERNIE = 3"}], "plait_ernie:ERNIE is a int, not a Family"),
        ([{"name": "other"}], "its name must be its architecture, ernie4_5"),
        ([{}, {"module": "plait_twin"}], "of plait_ernie and the plug-in ernie4_5 of plait_twin have the same name"),
        ([{"name": "llama", "code": CODE.replace('Family("ernie4_5', 'Family("llama')}], "plait's own llama"),
        (
            [{}, {"module": "plait_twin", "name": "twin", "code": CODE.replace('Family("ernie4_5', 'Family("twin')}],
            "both read ernie4_5",
        ),
    ],
)
def test_a_broken_or_clashing_plugin_is_named(ernie, install, packages, message):
    for package in packages:
        install(**package)
    with pytest.raises(plait.PlaitError, match=message):
        plait.load(ernie[1])


def test_a_built_in_family_looks_for_no_plugin(tiny, install):
    script = (
        "import sys; sys.path.append(sys.argv[1]); from plait.formats import open_checkpoint;"
        "from plait.models import describe; [describe(open_checkpoint(path)) for path in sys.argv[2:]];"
        "assert not {'plait_ernie', 'plait.models.families.plugins'} & sys.modules.keys()"
    )
    model = tiny("llama")
    subprocess.run([sys.executable, "-c", script, install(name="llama"), model.folder, model.gguf], check=True)


def test_the_guide_lists_exactly_the_promised_names():
    assert set(re.findall(r"`(\w+)`", "".join(re.findall(r"^\|[^|]*", GUIDE, re.MULTILINE)))) == set(plugin.__all__)
