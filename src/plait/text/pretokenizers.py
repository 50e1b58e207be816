"""How BPE vocabularies cut text into words. A GGUF file stores only a name for this, one of llama.cpp's.

Where llama.cpp approximates a publisher's pattern, as it does for letter case outside ASCII, this is the publisher's.
"""

from dataclasses import dataclass
from types import MappingProxyType
from typing import Literal

from tokenizers import Regex, pre_tokenizers

from plait.text.vocabulary import SPACE


@dataclass(frozen=True)
class Scheme:
    patterns: tuple[str, ...]
    """Applied in turn. Each match, and each stretch between two, is a word."""
    whole_words: bool = False
    """A word that is in the vocabulary is one token, whatever the merges say."""
    add_bos: bool = False
    """The default, where the file does not say."""
    text: Literal["bytes", "spaces", "words", "plain"] = "bytes"
    """What the merges act on: bytes, text with SPACE for spaces, that cut before each SPACE, or text as it is."""
    lowercase: bool = False
    drops_blanks: bool = False
    replacements: tuple[tuple[str, str], ...] = ()
    """Patterns, and what each is replaced with before the text is cut."""

    def pre_tokenizer(self) -> pre_tokenizers.PreTokenizer:
        steps: list[pre_tokenizers.PreTokenizer]
        steps = [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in self.patterns]
        if self.drops_blanks:
            steps.append(pre_tokenizers.WhitespaceSplit())
        if self.text == "bytes":
            steps.append(pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False))
        elif self.text == "words":
            steps.append(pre_tokenizers.Split(SPACE, "merged_with_next"))
        return pre_tokenizers.Sequence(steps)


_SUFFIX = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_WORD = _LEAD + r"\p{L}+"
_SIGNS = r" ?[^\s\p{L}\p{N}]+"
_BLANKS = r"\s+(?!\S)|\s+"
_BREAKS = r"\s*[\r\n]+|" + _BLANKS
_DIGIT, _THREE_DIGITS = r"\p{N}", r"\p{N}{1,3}"
_THOUSANDS = r"\p{N}{1,3}(?=(?:\p{N}{3})*(?!\p{N}))"
_LINES = r"[^\n]+|\n+"
_GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|" + _BLANKS
_BLOOM = " ?[^(\\s|.,!?\u2026\u3002\uff0c\u3001\u0964\u06d4\u060c)]+"
_HAN_KANA = "[\u4e00-\u9fa5\u3040-\u30ff]+"
_ASIAN = "[\u0800-\u9fa5\uac00-\ud7ff]+"
_DEEPSEEK_WORD = r"[!-/:-@\[-`{-~][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+| ?[\p{P}\p{S}]+"
_DEEPSEEK3 = rf"{_DEEPSEEK_WORD}[\r\n]*|{_BREAKS}"
# DeepSeek's first tokenizer lists the letters that had a case in the Unicode of its day.
_CASED_LETTERS = r"\s?[\p{Lu}\p{Ll}\p{Lt}&&[^\x{10d0}-\x{10ff}\x{1d400}-\x{1d7ff}\x{2d00}-\x{2d2d}]]+"
_WIDE_SIGNS = "\\s?[!-/:-~\uff01-\uff0f\uff1a-\uff5e\u2018-\u201f\u3000-\u3002]+"
_YOUTU_SCRIPTS = (
    "[\uac00-\ud7a3\u3131-\u318e]+|[\uff01\u2026\u201c\u201d\u2018\u2019\u2014\uff1a\uff1b\uff0c\u3001-\u303f"
    f"\ufe30-\ufe4f]+|[\u3105-\u312f]+|{_HAN_KANA}"
)
_AFMOE_SCRIPTS = (
    "[\u4e00-\u9fff\u3400-\u4dbf\uf900-\ufaff\u3040-\u30ff\uff65-\uff9f\u2f00-\u2fdf\u0e40-\u0eff\u1780-\u17ff"
    "\u1000-\u109f\uaa60-\uaa7f\ua9e0-\ua9ff\uac00-\ud7af\u1100-\u11ff]+"
)
_JAIS_BREAKS = "|".join([r"\s*[\r\n]+", *(rf"\s{{{2**n}}}(?!\S)" for n in range(9, 1, -1)), r"\s{1,2}(?!\S)|\s"])


def _gpt4(digits: str, *, word: str = _WORD, signs: str = _SIGNS + r"[\r\n]*", breaks: str = _BREAKS) -> str:
    return "|".join((_SUFFIX, word, digits, signs, breaks))


def _cased_words(suffix: str = _SUFFIX + "?", only: str = "") -> str:
    """Words that end where lower case turns to upper."""
    upper, lower = rf"[\p{{Lu}}\p{{Lt}}\p{{Lm}}\p{{Lo}}\p{{M}}{only}]", rf"[\p{{Ll}}\p{{Lm}}\p{{Lo}}\p{{M}}{only}]"
    return f"{_LEAD}{upper}*{lower}+{suffix}|{_LEAD}{upper}+{lower}*{suffix}"


def _gpt4o(digits: str, suffix: str = _SUFFIX + "?") -> str:
    return rf"{_cased_words(suffix)}|{digits}|{_SIGNS}[\r\n/]*|{_BREAKS}"


_LLAMA3, _QWEN2, _GPT4O, _TEKKEN = _gpt4(_THREE_DIGITS), _gpt4(_DIGIT), _gpt4o(_THREE_DIGITS), _gpt4o(_DIGIT, "")
_QWEN35 = _gpt4(_DIGIT, word=_LEAD + r"[\p{L}\p{M}]+", signs=r" ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*")
_EXAONE = _gpt4(_DIGIT, word=_LEAD + r"\p{L}\p{M}*(?: ?\p{L}\p{M}*)*", signs=_SIGNS + r"[\r\n/]?")
_KIMI = "|".join((r"\p{Han}+", _cased_words(only=r"&&[^\p{Han}]"), _THREE_DIGITS, _SIGNS + r"[\r\n]*", _BREAKS))
_CHAMELEON = ("<sentinel:[0-9]+>", "IMGIMG[A-I]{1,4}Z", r"[\t\n]|    |  ", _DIGIT, r"[\p{P}!-/:-@\[-`{-~]", _GPT2)

# Of the names for one scheme, the first is the one that converted files get.
_SCHEMES = {
    "gpt-2 phi-2 jina-es jina-de jina-v1-en jina-v2-es jina-v2-de jina-v2-code roberta-bpe gigachat a.x-4.0 mellum "
    "modern-bert exaone4 mpt olmo jais trillion granite-docling": Scheme((_GPT2,)),
    "smollm starcoder refact command-r codeshell exaone minerva-7b mellum2": Scheme((_DIGIT, _GPT2)),
    "llama-bpe llama3 llama-v3 falcon3 falcon-h1 midm-2.0 jina-v5-nano lfm2": Scheme(
        (_LLAMA3,), whole_words=True, add_bos=True
    ),
    "dbrx smaug-bpe chatglm-bpe": Scheme((_LLAMA3,)),
    "glm4 glm5": Scheme((_LLAMA3,), whole_words=True),
    "qwen2 deepseek-r1-qwen kormo f2llmv2 domyn-edge stablelm2 hunyuan solar-open megrez grok-2 "
    "bailingmoe bailingmoe2 llada-moe": Scheme((_QWEN2,)),
    "qwen35": Scheme((_QWEN35,)),
    "gpt-4o llama4 kanana2 talkie minimax-m2": Scheme((_GPT4O,)),
    "inkling2 granite-embed-multi-97m": Scheme((_GPT4O,), whole_words=True),
    "tekken pixtral": Scheme((_TEKKEN,), whole_words=True, add_bos=True),
    "tekken-num3": Scheme((_gpt4o(_THOUSANDS, ""),), whole_words=True, add_bos=True),
    "nemotron-3.5-embed": Scheme((_TEKKEN,), whole_words=True, add_bos=True, replacements=(("(?<=[\\[<])\u200c", ""),)),
    "deepseek-v3 hunyuan-dense hy_v4 joyai-llm": Scheme((_THREE_DIGITS, _HAN_KANA, _DEEPSEEK3)),
    "deepseek-llm": Scheme((r"[\r\n]", _CASED_LETTERS, _WIDE_SIGNS, r"\s+$", _ASIAN, r"\p{N}+")),
    "deepseek-coder": Scheme((r"[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", _ASIAN, _DIGIT)),
    "default": Scheme((r"[\p{P}$+<=>^~|]+", _GPT2, r"\p{N}+", "[0-9]{3}")),
    "falcon": Scheme((r"[\p{P}$+<=>^~|`]+", _GPT2, "[0-9]{3}")),
    "bloom poro-chat gpt3-finnish": Scheme((_BLOOM,)),
    "viking": Scheme((_BLOOM, _DIGIT)),
    "chameleon": Scheme(_CHAMELEON, add_bos=True),
    "afmoe": Scheme((_THOUSANDS, _AFMOE_SCRIPTS, _DEEPSEEK3)),
    "exaone-moe": Scheme((_EXAONE,)),
    "flint": Scheme((_THREE_DIGITS, _HAN_KANA, rf"{_cased_words()}| ?[\p{{P}}\p{{S}}]+[\r\n]*|{_BREAKS}")),
    "jais-2": Scheme((_gpt4(_THREE_DIGITS, breaks=_JAIS_BREAKS),)),
    "k2-horizon": Scheme((_gpt4(_THREE_DIGITS, word=_LEAD + "[\\p{L}\\p{M}\u200c\u200d]+"),)),
    "kimi-k2": Scheme((_KIMI,)),
    "laguna": Scheme((_LINES, _QWEN2)),
    "minicpm5": Scheme((_THREE_DIGITS, _gpt4(r"\p{N}+")), whole_words=True),
    "seed-coder": Scheme((_gpt4(_DIGIT, signs=_SIGNS),)),
    "spark2_5": Scheme((_THREE_DIGITS, _HAN_KANA, rf"{_DEEPSEEK_WORD}|[\r\n]|{_BLANKS}", _DIGIT)),
    "superbpe": Scheme((r"\p{N}+", r"(?=(\d{3})+(?!\d))")),
    "tiny_aya cohere2moe": Scheme((r"\d{1,3}(?=(?:\d{3})*\b)", _GPT4O)),
    "ufakzeka": Scheme((rf"{_WORD}|{_DIGIT}|{_SIGNS}[\r\n]*|{_BREAKS}",)),
    "youtu": Scheme((_YOUTU_SCRIPTS, _gpt4o(_DIGIT)), whole_words=True),
    "zonos3": Scheme((r"\p{N}{1,3}| ?[^\s\p{L}\p{N}]{2,}[\r\n/]*| +(?!\S)",)),
    "gemma4 granite-embed-multi-311m": Scheme((_LINES,), add_bos=True, text="spaces"),
    "sarvam-moe domyn-small": Scheme((_LINES,), text="spaces"),
    "mmbert": Scheme((_LINES,), text="words", replacements=((f"^(?=[^\\n {SPACE}])", " "),)),
    "soprano": Scheme(
        (_DIGIT, r"\s+|[\p{L}\p{N}_]+|[^\p{L}\p{N}_\s]+"), text="plain", lowercase=True, replacements=((r"\s+", " "),)
    ),
    "whitespace": Scheme((), text="plain", drops_blanks=True),
}
SCHEMES = MappingProxyType({name: scheme for names, scheme in _SCHEMES.items() for name in names.split()})
