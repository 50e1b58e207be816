"""transformers has Step 3.5's layers only inside Step 3.7. This gives them a head."""

import torch
from transformers import Step3p7PreTrainedModel, Step3p7TextConfig, Step3p7TextModel
from transformers.modeling_outputs import CausalLMOutput


class Step3p5ForCausalLM(Step3p7PreTrainedModel):
    config_class = Step3p7TextConfig

    def __init__(self, config):
        super().__init__(config)
        self.model = Step3p7TextModel(config)
        self.lm_head = torch.nn.Linear(config.hidden_size, config.vocab_size, bias=False)
        self.post_init()

    def forward(self, input_ids):
        return CausalLMOutput(logits=self.lm_head(self.model(input_ids).last_hidden_state))
