"""Small random decision models, laid out as their publishers do, each with something else that answers for it."""

import copy
import json
import shutil
from functools import cached_property
from types import SimpleNamespace

from plait.convert import convert
from tests.tiny import WIDTH, randomise

STATE = {"ticket": "The parcel came late, and crushed. Naïve of me!", "items": [2, None]}
QUESTIONS = {
    "team": {
        "type": "choice",
        "instructions": "Who?",
        "criteria": {"post": "Parcels", "pay": None, "web": {"b": 1, "a": 2}},
    },
    "angry": {"type": "noul", "instructions": ["Angry?"]},
    "urgency": {
        "type": "score",
        "instructions": "How urgent is the matter?",
        "criteria": ["low", "mid", {"x": 1}, "top"],
    },
    "refund": {"type": "noul", "instructions": "Pay back?", "criteria": {"true": "All of it", "false": "None"}},
    "one": {"type": "choice", "instructions": "Agreed?", "criteria": {"yes": "", "no": "Never"}},
}
CODES = list("ABCDEFG")


def write(folder, **files):
    for name, value in files.items():
        (folder / f"{name}.json").write_text(json.dumps(value))


def _save_head(module, path):
    from safetensors.torch import save_file

    randomise(module, 1)
    save_file(module.state_dict(), path)


class Decider:
    def __init__(self, base, folder, backbone=None):
        self.base, self.folder = base, folder
        shutil.copytree(base.folder, folder, dirs_exist_ok=True, ignore=shutil.ignore_patterns("model*", "config.json"))
        if backbone:
            self.backbone = copy.deepcopy(base.model.model)
            # Over so long a prompt, random attention is nearly a plain mean, and a wrong mask would hardly show.
            for name, weight in self.backbone.named_parameters():
                if name.endswith("self_attn.o_proj.weight"):
                    weight.mul_(6)
            self.backbone.save_pretrained(folder / backbone)

    @cached_property
    def gguf(self):
        convert(self.folder, path := self.folder.with_name(f"{self.folder.name}.gguf"), "F32")
        return path

    @cached_property
    def pipeline(self):
        from transformers import AutoModelForDecision, AutoTokenizer, DecisionPipeline

        model = AutoModelForDecision.from_pretrained(self.folder).eval()
        return DecisionPipeline(model=model, tokenizer=AutoTokenizer.from_pretrained(self.folder), device="cpu")

    def expected(self, state, questions):
        return self.pipeline({"state": state, "questions": questions})


class Coded(Decider):
    def __init__(self, base, folder, **config):
        from tokenizers import Tokenizer
        from torch import nn

        super().__init__(base, folder, ".")
        self.tokens = list(map(Tokenizer.from_file(str(folder / "tokenizer.json")).token_to_id, CODES))
        write(folder, decision_config={"codes": CODES, "token_ids": self.tokens, "temperature": 1.7, **config})
        _save_head(nn.Linear(WIDTH, len(CODES), bias=False), folder / "readout.safetensors")


class Judge(Decider):
    def __init__(self, base, folder):
        from torch import nn

        from tests.adapter_files import save_peft

        super().__init__(base, folder)
        base.model.save_pretrained(folder)
        save_peft(SimpleNamespace(model=base.model), folder / "adapter", target_modules=["q_proj", "down_proj"])
        ranges = {"noul": [0, 2], "score": [2, 6], "choice": [6, 13]}
        slots = {"num_slots": 13, "ranges": ranges, "verbalizers": ["false", "true", *"0123", *CODES]}
        temperatures = {"noul": 0.8, "score": 1.3, "choice": 2}
        write(folder, judge_config={"slots": slots, "softcap": 2.0}, calibration={"per_kind": temperatures})
        _save_head(nn.ModuleDict({"proj": nn.Linear(WIDTH, 13)}), folder / "head.safetensors")


class Saved(Decider):
    """Another decider, after transformers has loaded and saved it."""

    def __init__(self, other, folder):
        super().__init__(other.base, folder)
        other.pipeline.model.save_pretrained(folder)


class Package(Decider):
    """transformers has no Decision 2.0, so its head is written out here, over transformers' language model."""

    BIAS, TEMPERATURES = (0.4, -0.3, 0.0, 0.2), (("noul", 0.7), ("choice", 1.0), ("score", 1.5))

    def __init__(self, base, folder):
        from torch import nn

        super().__init__(base, folder, "backbone")
        layers = {name: nn.LayerNorm(WIDTH) for name in ("candidate_norm", "query_norm")}
        layers |= {
            name: nn.Linear(WIDTH, 32, name == "candidate_mlp")
            for name in ("key", "query", "candidate_mlp", "query_mlp")
        }
        self.head = nn.ModuleDict(layers | {"scalar": nn.Linear(32, 1, False)})
        _save_head(self.head, folder / "decision_head.safetensors")
        pointer = {"decision_format": "vllm-sr-decision", "format_version": 2, "model_type": "decision2"}
        write(
            folder,
            config=pointer | {"model_config": "decision_config.json", "backbone": {"config": "backbone/config.json"}},
            decision_config={
                "architecture": "qwen3-text-endpoints-global-query-shared-bilinear-mlp",
                "head_variant": "shared",
            },
            score_bias={"offsets": {"4": self.BIAS}},
            calibration={"temperature_by_type": dict(self.TEMPERATURES)},
        )

    def expected(self, state, questions):
        return {name: self._answer(state, question) for name, question in questions.items()}

    def _answer(self, state, question):
        import torch
        from tokenizers import Tokenizer
        from transformers.decision import Question

        def shown(value):
            compact = {"ensure_ascii": False, "sort_keys": True, "separators": (",", ":")}
            return value if isinstance(value, str) else json.dumps(value, **compact)

        kind, options, head = question["type"], question.get("criteria", {"false": "No", "true": "Yes"}), self.head
        options = {str(level): text for level, text in enumerate(options)} if kind == "score" else options
        texts = [
            f"Context:\n{shown(state)}\n\nTask type: {kind}\nQuestion:\n{shown(question['instructions'])}\nOptions:",
            *(f"\n<option>\n{shown({'key': key, 'description': text})}\n</option>" for key, text in options.items()),
            "\n\nSelect the single option best supported by the context and instructions.\nDecision:",
        ]
        pieces = [
            torch.tensor(e.ids) for e in Tokenizer.from_file(str(self.folder / "tokenizer.json")).encode_batch(texts)
        ]
        ends = torch.tensor(list(map(len, pieces))).cumsum(0) - 1
        hidden = self.backbone(torch.cat(pieces)[None]).last_hidden_state[0, ends[1:]]
        each, query = head["candidate_norm"](hidden[:-1]), head["query_norm"](hidden[-1])
        scores = head["key"](each) @ head["query"](query) / 32**0.5
        scores += head["scalar"](torch.nn.functional.gelu(head["candidate_mlp"](each) + head["query_mlp"](query)))[:, 0]
        scores += torch.tensor(self.BIAS) if kind == "score" else 0
        probabilities = (scores / dict(self.TEMPERATURES)[kind]).softmax(0).tolist()
        return Question("", kind, None, list(options), [], list(options.values())).answer(probabilities)


def make(name, folder, tiny, decider):
    d3 = {
        "format_id": "d3-code-readout-v1",
        "prompt": "d3",
        "attention_mode": "noncausal_full_attention",
        "pooling": "last",
    }
    return {
        "d3": lambda: Coded(tiny("qwen35"), folder, **d3),
        "pplx": lambda: Coded(tiny("qwen35"), folder),
        "jev": lambda: Judge(tiny("qwen35-text"), folder),
        "saved": lambda: Saved(decider("d3"), folder),
        "decision2": lambda: Package(tiny("qwen3"), folder),
    }[name]()
