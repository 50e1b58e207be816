"""A vocabulary from a Hugging Face folder: tokenizer.json, and the settings and templates beside it."""

import json
from collections.abc import Collection, Container, Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from tokenizers import AddedToken, Tokenizer

from plait.errors import FileError, PlaitError, UnsupportedError
from plait.formats.files import read_object, read_text
from plait.text import older_files
from plait.text.cuts import Cuts, between_words
from plait.text.vocabulary import Frame, Marker, Spelling, Vocabulary, end_markers, new_placeholder

# No model is this wide; a config.json that says so is damaged.
_MAX_SIZE = 2**24


def read_folder(folder: Path) -> Vocabulary:
    settings = _settings(folder / "special_tokens_map.json") | _settings(folder / "tokenizer_config.json")
    config = _settings(folder / "config.json")
    if isinstance(config.get("text_config"), dict):
        config = config["text_config"] | {key: value for key, value in config.items() if value is not None}
    path, backend, settings = _load(folder, settings, config.get("model_type"))

    added = backend.get_added_tokens_decoder()
    size = max(backend.get_vocab_size(with_added_tokens=False), max(added, default=-1) + 1)
    if isinstance(padded := config.get("vocab_size"), int) and padded <= _MAX_SIZE:
        size = max(size, padded)
    declared = dict(_named_tokens(settings, backend))
    markers = _markers(backend, added, declared)
    ends = end_markers({token.content: number for number, token in added.items()}, markers)
    markers = {text: Marker(token) for text, token in ends.items()} | markers
    # The library leaves its special tokens in the text, where the encoder wants them.
    backend.add_special_tokens([AddedToken(text, normalized=False, special=True) for text in markers])
    backend.encode_special_tokens = True
    placeholder = new_placeholder()
    backend.add_tokens([AddedToken(placeholder, normalized=False)])
    spare = backend.token_to_id(placeholder)
    if backend.model.id_to_token(spare) is not None:
        raise FileError(f"{path} is damaged: its token ids have gaps")

    generation = _settings(folder / "generation_config.json")
    listed_ends = [*_ids(generation.get("eos_token_id"), size), *_ids(config.get("eos_token_id"), size)]
    fallbacks = {"bos_token": _ids(config.get("bos_token_id"), size), "eos_token": listed_ends}
    named = {role: ids[0] for role, ids in fallbacks.items() if ids and role not in settings} | declared
    if (unknown := _unknown(backend)) is not None:
        named.setdefault("unk_token", unknown)
    spelling, space_prefix = _spelling(backend, path)
    return Vocabulary(
        size=size,
        piece=lambda token: None if token == spare else backend.id_to_token(token),
        backend=lambda: backend,
        backend_for=None,
        placeholder=placeholder,
        spelling=spelling,
        space_prefix=space_prefix,
        markers=markers,
        literals=frozenset(number for number, token in added.items() if token.content not in markers),
        named=named,
        end_tokens=frozenset([*listed_ends, *ends.values(), *_ids(named.get("eos_token"), size)]),
        frame=_frame(backend, placeholder, settings, named),
        templates=_templates(folder, settings),
        suppressed=tuple(_ids(generation.get("suppress_tokens"), size)),
        cuts=(lambda: _cuts(backend, added.values(), markers, placeholder))
        if spelling is Spelling.BYTE_LEVEL
        else None,
    )


def _cuts(backend: Tokenizer, added: Collection[AddedToken], markers: Container[str], placeholder: str) -> Cuts | None:
    """None if an added token, or a normalizer other than NFC, may look across a cut."""
    looking = any(token.lstrip or token.rstrip or token.single_word for token in added if token.content not in markers)
    if looking or backend.pre_tokenizer is None or any(step["type"] != "NFC" for step in steps(backend.normalizer)):
        return None
    return between_words(backend.pre_tokenizer, [placeholder, *(token.content for token in added)])


def _settings(path: Path) -> dict[str, Any]:
    return read_object(path, optional=True)


def steps(component: Any) -> list[dict[str, Any]]:
    """The description of a normalizer, pre-tokenizer or decoder, with its sequences flattened."""
    if component is None:
        return []
    described = component if isinstance(component, dict) else json.loads(component.__getstate__())
    if described["type"] != "Sequence":
        return [described]
    return [step for value in described.values() if isinstance(value, list) for item in value for step in steps(item)]


def _load(folder: Path, settings: dict[str, Any], model_type: object) -> tuple[Path, Tokenizer, dict[str, Any]]:
    """The path that errors should name, the backend, and the settings with any defaults that go with it."""
    path = folder / "tokenizer.json"
    try:
        if not path.exists() and any((folder / name).exists() for name in older_files.FILES):
            path = folder
            backend, settings = older_files.build(folder, settings, model_type)
        else:
            backend = Tokenizer.from_str(read_text(path))
    except (KeyboardInterrupt, SystemExit, PlaitError):
        raise
    except BaseException as error:  # a panic in the library is not an Exception
        raise FileError(f"{path} is not a valid tokenizer: {error}") from None
    # Files keep whatever was set when they were saved, and that would cut or pad texts silently.
    backend.no_truncation()
    backend.no_padding()
    return path, backend, settings


def _ids(value: object, size: int) -> list[int]:
    values = value if isinstance(value, list) else [value]
    return [token for token in values if isinstance(token, int) and 0 <= token < size]


def _named_tokens(settings: Mapping[str, Any], backend: Tokenizer) -> Iterator[tuple[str, int]]:
    extra = settings.get("extra_special_tokens")
    for role, value in {**(extra if isinstance(extra, dict) else {}), **settings}.items():
        text = value.get("content") if isinstance(value, dict) else value
        if role.endswith("_token") and isinstance(text, str) and (token := backend.token_to_id(text)) is not None:
            yield role, token


def _markers(backend: Tokenizer, added: Mapping[int, AddedToken], named: Mapping[str, int]) -> dict[str, Marker]:
    """The special tokens. transformers counts the named ones among them, whatever tokenizer.json says."""
    markers = {backend.id_to_token(token): Marker(token) for token in named.values()}
    for number, token in added.items():
        if token.special or token.content in markers:
            markers[token.content] = Marker(number, token.lstrip, token.rstrip)
    return {text: marker for text, marker in markers.items() if text}


def _unknown(backend: Tokenizer) -> int | None:
    """The model's own unknown token. Unigram does not tell, so it is shown a character that no vocabulary has."""
    if hasattr(backend.model, "unk_token"):
        text = backend.model.unk_token
        return backend.token_to_id(text) if text else None
    try:
        pieces = backend.model.tokenize("\U0010ffff")
    except Exception:  # what the library raises when there is none
        return None
    return pieces[0].id if len(pieces) == 1 else None


def _spelling(backend: Tokenizer, path: Path) -> tuple[Spelling, bool]:
    """How tokens are spelled, and whether decoding takes a space off the front."""
    decoders = {step["type"]: step for step in steps(backend.decoder)}
    if "ByteLevel" in decoders:
        return Spelling.BYTE_LEVEL, False
    if "Metaspace" in decoders:
        return Spelling.SENTENCEPIECE, decoders["Metaspace"]["prepend_scheme"] != "never"
    if decoders.keys() & {"Replace", "ByteFallback", "Fuse"}:
        return Spelling.SENTENCEPIECE, "Strip" in decoders
    if decoders.keys() <= {"WordPiece"}:
        return Spelling.WORDPIECE, True
    raise UnsupportedError(f"{path} uses the decoder {', '.join(decoders)}, which plait does not know")


def _frame(backend: Tokenizer, placeholder: str, settings: Mapping[str, Any], named: Mapping[str, int]) -> Frame:
    """What the post-processor puts round a text and a pair, unless the settings ask otherwise."""
    (mark,) = backend.encode(placeholder, add_special_tokens=False).ids
    single, pair = backend.encode(placeholder).ids, backend.encode(placeholder, placeholder)
    if single.count(mark) != 1 or pair.ids.count(mark) != 2:
        raise UnsupportedError("tokenizer.json has a post-processor that drops or repeats the text")
    at, first = single.index(mark), pair.ids.index(mark)
    second = pair.ids.index(mark, first + 1)
    frame = Frame(tuple(single[:at]), tuple(pair.ids[first + 1 : second]), tuple(single[at + 1 :]))

    def as_set(tokens: tuple[int, ...], role: str) -> tuple[int, ...]:
        wanted = settings.get(f"add_{role}")
        if not isinstance(wanted, bool) or role not in named:
            return tokens
        return tokens or (named[role],) if wanted else tuple(token for token in tokens if token != named[role])

    return replace(
        frame,
        before=as_set(frame.before, "bos_token"),
        after=as_set(frame.after, "eos_token"),
        second_type=pair.type_ids[second] if frame.between else 0,
    )


def _templates(folder: Path, settings: Mapping[str, Any]) -> dict[str, str]:
    """Files of their own come first, then the processor's JSON file, then the tokenizer's settings."""
    listed = _settings(folder / "chat_template.json").get("chat_template") or settings.get("chat_template") or []
    entries = [{"name": "default", "template": listed}] if isinstance(listed, str) else listed
    if not isinstance(entries, list) or not all(
        isinstance(entry, dict) and isinstance(entry.get("name"), str) and isinstance(entry.get("template"), str)
        for entry in entries
    ):
        raise FileError(f"{folder} is damaged: chat_template is neither a string nor a list of named templates")
    files = {path.stem: path for path in folder.glob("additional_chat_templates/*.jinja")}
    files["default"] = folder / "chat_template.jinja"
    templates = {entry["name"]: entry["template"] for entry in entries}
    return templates | {name: read_text(path) for name, path in files.items() if path.is_file()}
