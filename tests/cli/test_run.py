import os
import signal
import subprocess
import sys
from dataclasses import fields

import pytest

import plait
from plait.cli import run, sampling
from plait.cli.chat import Chat
from plait.cli.parser import Parser

GREEDY = ("--temp", "0", "-n", "12")
PLAIT = (sys.executable, "-m", "plait")
posix = pytest.mark.skipif(os.name != "posix", reason="uses POSIX signals and terminals")


@pytest.fixture(scope="module")
def model(llama):
    with plait.load(llama, quiet=True) as model:
        yield model


def answer(model, text, *opening, **options):
    reply = model.chat(
        [*opening, {"role": "user", "content": text}], **({"temperature": 0, "max_tokens": 12} | options)
    )
    return reply.text.removesuffix("\n") + "\n"


def test_the_answer_goes_to_stdout_and_the_speed_to_stderr(command, llama, model):
    status, out, err = command("run", llama, "Hi", *GREEDY)
    assert (status, out) == (0, answer(model, "Hi"))
    assert "answer: 12 tokens" in err


def test_a_pasted_llama_cpp_command(command, llama, model):
    flags = "-ngl 99 -fa on --jinja --no-mmap -c 0 -t -1 -b 64 -ub 512 -np 1 -ctk f16 -ctv f16 -s 3 -n 12 --top-k 9 -q"
    outcome = command("run", "-m", llama, "-sys", r"Be\nbrief", "-e", "-p", "Hi", *flags.split())
    system = {"role": "system", "content": "Be\nbrief"}
    assert outcome == (0, answer(model, "Hi", system, temperature=None, seed=3, top_k=9), "")


def test_every_way_to_give_a_prompt(command, llama, model, tmp_path):
    saved = "\ufeff-é\r\nb\r\n".encode()
    (path := tmp_path / "my prompt.txt").write_bytes(saved)
    expected = answer(model, "-é\nb")
    assert command("run", llama, *GREEDY, stdin=saved).out == expected
    assert command("run", "-fa", llama, "-f", path, *GREEDY).out == expected
    assert command("run", llama, *GREEDY, "--", "-é\nb").out == expected


@pytest.mark.parametrize("saved", [b"a\nb\n", b"a\rb\r", b"a\r\nb\n\r\n\n"])
def test_line_ends_in_files_do_not_reach_the_model(command, llama, tmp_path, saved):
    (path := tmp_path / "text").write_bytes(saved)
    (template := tmp_path / "t.jinja").write_text("{{ raise_exception(messages | map(attribute='content') | list) }}")
    outcome = command("run", llama, "-sysf", path, "-f", path, "--chat-template-file", template, "-q")
    assert outcome.refused(r"['a\nb', 'a\nb']")


def test_an_empty_prompt_file_and_two_system_messages_are_refused(command, llama, tmp_path):
    (path := tmp_path / "text").touch()
    assert command("run", llama, "-f", path).refused("text is empty")
    for flag in ("-f", "-sysf", "--chat-template-file"):  # as an unset shell variable leaves it
        assert command("run", llama, "Hi", flag, "").refused('cannot read ""')
    assert command("run", llama, "Hi", "-sysf", path, "-sys", "Be brief").refused("not both")


def test_raw_prompts_parse_markers(command, llama, model):
    expected = model.generate([1, *model.tokenize("a")], temperature=0, max_tokens=12).text
    assert command("run", llama, "--raw", "<|im_start|>a", *GREEDY).out.rstrip("\n") == expected.rstrip("\n")


def test_template_options(command, llama, tmp_path):
    (path := tmp_path / "t.jinja").write_text("{{ raise_exception(enable_thinking ~ '/' ~ mood) }}")
    flags = ("--chat-template-file", path, "--chat-template-kwargs", '{"mood": "calm"}', "--no-think", "-q")
    assert command("run", llama, "Hi", *flags).refused("False/calm")


def test_reasoning_goes_to_stderr(command, llama, tmp_path):
    template = "{{ messages[0].content }}<think>{# </think> #}"
    (path := tmp_path / "t.jinja").write_text(template)
    with plait.load(llama, chat_template=template) as thinker:
        reply = thinker.chat([{"role": "user", "content": "Hi"}], reasoning_budget=3, temperature=0, max_tokens=24)
    flags = ("--chat-template-file", path, "--reasoning-budget", 3, "--temp", 0, "-n", 24, "-q")
    _, out, err = command("run", llama, "Hi", *flags)
    assert reply.reasoning and reply.text
    assert (out.strip(), err.strip()) == (reply.text.strip(), reply.reasoning)


def test_rope_flags_reach_the_model(command, llama, model):
    status, out, _ = command("run", llama, "Hi", *GREEDY, "--rope-scaling", "linear", "--rope-scale", "8")
    assert status == 0
    assert out != answer(model, "Hi")


def test_every_sampling_option_has_a_flag():
    parser = Parser("plait run", "")
    run.configure(parser)
    options = sampling.options(parser.read(["m", "-l", "5-inf", "-l", "6+1.5", "-r", "x", "-s", "-1", "-n", "-1"]))
    unflagged = {"n", "logprobs", "prompt_logprobs", "json_mode"}
    assert options.keys() == {option.name for option in fields(plait.SamplingOptions)} - unflagged
    assert (options["logit_bias"], options["stop"]) == ({5: float("-inf"), 6: 1.5}, ["x"])
    assert options["seed"] is options["max_tokens"] is None


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["a" * 100, "-c", "64"], "64"),
        (["two", "words"], "quotes"),
        ([], "give a prompt"),
        (["a", "-i"], "terminal"),
        (["a", "-mu", "model.gguf"], "-mu"),
        (["a", "--temp", "hot"], "hot"),
        (["a", "--top-p", "7"], "top_p"),
        (["a", "-l", "5"], "15043+1"),
        (["a", "-ctk", "q8_0"], "-ctv"),
        (["a", "--device", "abacus"], "abacus"),
        (["a", "--raw", "-sys", "b"], "--raw"),
        (["a", "--chat-template-kwargs", "[]"], "JSON object"),
        (["-f", "absent.txt"], "absent.txt"),
    ],
)
def test_mistakes_get_one_line(command, llama, arguments, cause):
    assert command("run", llama, "-q", *arguments).refused(cause)


def test_a_full_context_is_announced(command, llama):
    status, _, err = command("run", llama, "Hi", "-c", "40", "--ignore-eos", "-q")
    assert status == 0
    assert "context of 40 tokens is full" in err


def test_a_chat_can_go_on_after_its_context_fills(llama, capsys):
    with plait.load(llama, context_size=120, quiet=True) as model:
        only_a = {model.tokenize("a")[0]: 1000}
        chat = Chat(model, [], {"max_tokens": 8, "logit_bias": only_a}, quiet=True)
        for text in ("1" * 20, "2" * 20, "3" * 20):
            assert chat.handle(text)
        assert "The context is full" in capsys.readouterr().err
        chat.handle("/trim")
        assert [(asked["content"], answer) for asked, answer in chat.turns] == [
            ("2" * 20, "a" * 8),
            ("3" * 20, "a" * 8),
        ]
        chat.handle("/clear")
        chat.handle("4" * 200)
        assert "too long" in capsys.readouterr().err
        assert chat.turns == []
        assert not chat.handle("/exit")


def start(*arguments, **streams):
    pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    return subprocess.Popen([*PLAIT, "run", "-q", *map(str, arguments)], **pipes | streams)


def test_piped_input_follows_the_prompt(llama, model):
    process = start(llama, "Sum up", *GREEDY, stdin=subprocess.PIPE)
    out, _ = process.communicate(b"text\n", timeout=120)
    assert out.decode() == answer(model, "Sum up\n\ntext").replace("\n", os.linesep)


@posix
@pytest.mark.parametrize(("how", "status"), [("close", 141), ("interrupt", 130)])
def test_closed_pipes_and_ctrl_c_are_quiet(llama, model, how, status):
    with start(llama, "Hi", "--ignore-eos", "-c", "200000") as process:
        try:
            assert process.stdout.read(1)
            process.stdout.close() if how == "close" else process.send_signal(signal.SIGINT)
            assert process.wait(60) == status
            assert process.stderr.read() == b""
        finally:
            process.kill()


def test_a_warm_start_imports_nothing_heavy(llama, model):
    arguments = [sys.executable, "-X", "importtime", "-m", "plait", "run", llama, "Hi", "-n", "1"]
    result = subprocess.run(arguments, stdin=subprocess.DEVNULL, capture_output=True, check=True, timeout=120)
    imported = {line.rpartition("|")[2].strip() for line in result.stderr.decode().splitlines()}
    assert "numpy" in imported
    assert not imported & {"gguf", "huggingface_hub", "numba", "prompt_toolkit", "rich", "torch"}
