"""Folders with no tokenizer.json, whose vocabulary files mean what transformers' class for them says they do."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from tokenizers import AddedToken, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors

from plait.errors import FileError
from plait.formats.files import Reader, read_object, read_text
from plait.formats.settings import Settings
from plait.text.bpe import scored_merges
from plait.text.pretokenizers import SCHEMES
from plait.text.vocabulary import SPACE

# A backend with no added tokens, and the class's defaults for the named ones.
_Built = tuple[Tokenizer, Mapping[str, object]]
_Build = Callable[[Path, Settings], _Built]

FILES = ("vocab.txt", "vocab.json", "tokenizer.model")
_FLAGS = ("single_word", "lstrip", "rstrip", "normalized", "special")
# By model_type, for settings that name no class.
_USUAL = (("bert", "Bert"), ("llama", "Llama"), ("mistral", "Llama"), ("qwen2", "Qwen2"), ("qwen3", "Qwen2"))


def build(folder: Path, given: Mapping[str, Any], model_type: object) -> tuple[Tokenizer, dict[str, Any]]:
    """The backend that tokenizer.json would hold, and the settings with the class's defaults filled in."""
    settings = Settings(given, f"{folder} has no tokenizer.json, and ")
    kinds: dict[str, _Build] = {"Bert": _bert, "GPT2": _gpt2, "Qwen2": _qwen2, "Llama": _llama}
    classes = {f"{kind}Tokenizer{speed}": read for kind, read in kinds.items() for speed in ("", "Fast")}
    usual = next((f"{kind}Tokenizer" for name, kind in _USUAL if name == model_type), None)
    backend, defaults = settings.choice("tokenizer_class", classes, usual)(folder, settings)
    _add_tokens(backend, folder, settings)
    return backend, {**defaults, **given}


def _add_tokens(backend: Tokenizer, folder: Path, settings: Settings) -> None:
    special = [_text(token) for token in settings.get("additional_special_tokens", [])]
    listed = {int(number): token for number, token in settings.section("added_tokens_decoder").values.items()}
    for text, number in read_object(folder / "added_tokens.json", optional=True).items():
        listed.setdefault(number, {"content": text, "special": text in special})
    for number, token in sorted(listed.items()):
        backend.add_tokens([AddedToken(token["content"], **{flag: token[flag] for flag in _FLAGS if flag in token})])
        if backend.token_to_id(token["content"]) != number:
            raise FileError(f"{folder} is damaged: the added token {token['content']!r} cannot have id {number}")
    added = {token["content"] for token in listed.values()}
    backend.add_special_tokens([text for text in special if text not in added])


def _text(token: Any) -> str:
    return str(token["content"] if isinstance(token, dict) else token)


def _lines(path: Path) -> list[str]:
    # Not `splitlines`, which also cuts at characters that tokens hold.
    return read_text(path).rstrip("\n").split("\n")


def _bert(folder: Path, settings: Settings) -> _Built:
    defaults = {f"{role}_token": f"[{role.upper()}]" for role in ("unk", "cls", "sep", "pad", "mask")}
    unknown, first, last, *_ = (_text(settings.get(role, text)) for role, text in defaults.items())
    vocab = {text: token for token, text in enumerate(_lines(folder / "vocab.txt"))}
    if missing := {unknown, first, last} - vocab.keys():
        raise FileError(f"{folder / 'vocab.txt'} has no line {min(missing)}")
    settings.expect("do_basic_tokenize", True)
    lowercase = settings.flag("do_lower_case", True)
    backend = Tokenizer(models.WordPiece(vocab, unk_token=unknown))
    backend.normalizer = normalizers.BertNormalizer(
        handle_chinese_chars=settings.flag("tokenize_chinese_chars", True),
        strip_accents=settings.flag("strip_accents", lowercase),
        lowercase=lowercase,
    )
    backend.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    backend.post_processor = processors.BertProcessing((last, vocab[last]), (first, vocab[first]))
    backend.decoder = decoders.WordPiece()
    return backend, defaults


def _byte_level(folder: Path, settings: Settings, scheme: str) -> Tokenizer:
    settings.expect("add_prefix_space", False)
    lines = (line.partition(" ") for line in _lines(folder / "merges.txt") if line and not line.startswith("#version"))
    backend = Tokenizer(models.BPE(read_object(folder / "vocab.json"), [(left, right) for left, _, right in lines]))
    backend.pre_tokenizer = SCHEMES[scheme].pre_tokenizer()
    backend.decoder = decoders.ByteLevel()
    return backend


def _gpt2(folder: Path, settings: Settings) -> _Built:
    return _byte_level(folder, settings, "gpt-2"), dict.fromkeys(("bos_token", "eos_token"), "<|endoftext|>")


def _qwen2(folder: Path, settings: Settings) -> _Built:
    backend = _byte_level(folder, settings, "qwen2")
    backend.normalizer = normalizers.NFC()
    return backend, dict.fromkeys(("eos_token", "pad_token"), "<|endoftext|>")


def _llama(folder: Path, settings: Settings) -> _Built:
    from sentencepiece import SentencePieceProcessor

    file = Reader(folder / "tokenizer.model")
    try:
        model = SentencePieceProcessor(model_proto=file.read(0, file.size).tobytes())
    except RuntimeError:
        file.refuse_as_not("a SentencePiece model")
    tokens = list(range(len(model)))
    vocab = dict(zip(model.id_to_piece(tokens), tokens, strict=True))
    merges = scored_merges(model.get_score(tokens))(vocab)
    unknown = model.id_to_piece(model.unk_id())
    backend = Tokenizer(models.BPE(vocab, merges, unk_token=unknown, fuse_unk=True, byte_fallback=True))
    backend.add_special_tokens([text for text, token in vocab.items() if model.is_control(token)])
    spaced = settings.flag("add_prefix_space", True)
    where = "never" if not spaced else "always" if settings.flag("legacy", False) else "first"
    backend.pre_tokenizer = pre_tokenizers.Metaspace(SPACE, where, split=False)
    backend.decoder = decoders.Metaspace(SPACE, where, split=False)
    return backend, {"unk_token": "<unk>", "bos_token": "<s>", "eos_token": "</s>", "add_bos_token": True}
