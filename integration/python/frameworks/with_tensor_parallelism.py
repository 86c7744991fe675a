"""transformers' tensor-parallel inference, which chooses Gloo by itself."""

import os

import tiny
import torch
from transformers import AutoModelForCausalLM, DistributedConfig

whole = tiny.language_model()
folder = f"model-{os.environ['RANK']}"
whole.save_pretrained(folder)
model = AutoModelForCausalLM.from_pretrained(
    folder, distributed_config=DistributedConfig(tp_size=2)
)
prompts = tiny.tokens()[: tiny.STEPS, None]
with torch.no_grad():
    options = {"max_new_tokens": 4, "do_sample": False}
    assert torch.equal(model.generate(prompts[0], **options), whole.generate(prompts[0], **options))
    tiny.report([model(prompt, labels=prompt).loss for prompt in prompts])
