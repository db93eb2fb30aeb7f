"""The whole way from what a trainer writes to what a server loads."""

import pytest
import torch

from prep.cli.main import main

pytestmark = pytest.mark.peer
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def test_a_training_checkpoint_and_an_adapter_become_two_folders_that_generate_text():
    import peft
    from transformers import AutoModelForCausalLM, AutoTokenizer

    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    weights = {f"_orig_mod.{name}": tensor for name, tensor in model.state_dict().items()}
    torch.save(
        {"model": weights, "optimizer": {"state": {0: {"exp_avg": torch.ones(3)}}}, "step": 7}, "step7.pt"
    )
    before = model.model.layers[0].self_attn.q_proj.weight.clone()
    adapted = peft.get_peft_model(model, peft.LoraConfig(r=4, target_modules=["q_proj", "down_proj"]))
    for name, parameter in adapted.named_parameters():
        if "lora_B" in name:
            torch.nn.init.normal_(parameter, std=0.02)
    adapted.save_pretrained("adapter")
    expected = adapted.merge_and_unload().model.layers[0].self_attn.q_proj.weight

    keys = {"input": "step7.pt", "strip": "_orig_mod.", "base_model": MODEL, "lora": "adapter"}
    words = [f"steps.merged.{name}={value}" for name, value in keys.items()]
    assert main(["experiment=servable_model", *words, "out=o", "tracking=none"]) == 0

    question = [{"role": "user", "content": "What is the capital of France?"}]
    for folder in "o/merged/bf16", "o/quantised/fp8_dynamic":
        tokenizer = AutoTokenizer.from_pretrained(folder)
        served, info = AutoModelForCausalLM.from_pretrained(folder, output_loading_info=True)
        assert not any(info.values())
        prompt = tokenizer.apply_chat_template(question, add_generation_prompt=True, return_tensors="pt")
        assert "Paris" in tokenizer.decode(served.generate(**prompt, max_new_tokens=10, do_sample=False)[0])
        if folder.endswith("bf16"):
            merged = served.model.layers[0].self_attn.q_proj.weight
            assert (merged == expected.bfloat16()).float().mean() > 0.999
            assert (merged == before.bfloat16()).float().mean() < 0.9
    assert main(["task=verify", "input=o"]) == 0
