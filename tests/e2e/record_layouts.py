"""Records in layouts.json what Transformers makes of the checkpoints of layouts.py.

Run it after changing those. It needs `pip install torch transformers`, which the tests do not.
"""

import itertools
import json
import tempfile
from contextlib import ExitStack
from pathlib import Path

import torch
import transformers
from layouts import LAYOUTS, make_prompt, make_tensors, write_checkpoint
from safetensors.torch import load_file

PROMPT_LENGTHS = (7, 300)  # The GPU has other kernels for more than 256 rows.
ANSWER_LENGTH = 6
LEAST_LOGPROB_GAP = 0.2
# Where two experts nearly tie, rounding to BF16 moves a log-probability by 0.5. So a prompt is
# kept only if noise of about twice that rounding, in every product, never moves one far.
NOISE = 0.003
NOISY_RUNS = 32
MOST_NOISY_ERROR = 0.13

E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])


def dequantize(layout, stored, name):
    weight = stored[name]
    if f"{name}_scale_inv" in stored:
        scales = stored[f"{name}_scale_inv"].repeat_interleave(128, 0).repeat_interleave(128, 1)
        weight = weight.float() * scales[: weight.shape[0], : weight.shape[1]]
    elif f"{name}_scale_2" in stored:
        nibbles = torch.stack([weight & 15, weight >> 4], dim=-1).flatten(1).long()
        scales = stored[f"{name}_scale"].float().repeat_interleave(16, 1)
        weight = torch.cat([E2M1, -E2M1])[nibbles] * scales * stored[f"{name}_scale_2"]
    return (weight.bfloat16() if layout.decoded in name else weight).float()


def load_model(layout, folder):
    settings = {key: value for key, value in layout.network.items() if key != "model_type"}
    heads = settings["num_attention_heads"]
    config = transformers.DeepseekV3Config(**settings, num_key_value_heads=heads)
    model = transformers.DeepseekV3ForCausalLM(config).eval()
    stored = load_file(folder / "model.safetensors")

    def weight(name):
        module, _, part = f"{layout.prefix}{name}".rpartition(".")
        if not module.endswith(".experts"):
            return dequantize(layout, stored, f"{module}.{part}")
        parts = ["gate_proj", "up_proj"] if part == "gate_up_proj" else [part]
        return torch.stack(
            [
                torch.cat(
                    [dequantize(layout, stored, f"{module}.{i}.{each}.weight") for each in parts]
                )
                for i in range(config.n_routed_experts)
            ]
        )

    model.load_state_dict({name: weight(name) for name in model.state_dict()})
    return model


def answer(model, prompt):
    """The greedy tokens and their log-probabilities, or None at a near tie."""
    tokens, logprobs, cache = [], [], None
    for _ in range(ANSWER_LENGTH):
        output = model(torch.tensor([tokens[-1:] or prompt]), cache=cache)
        cache = output.cache
        best = output.logits[0, -1].log_softmax(-1).topk(2)
        if best.values[0] - best.values[1] < LEAST_LOGPROB_GAP:
            return None
        tokens.append(int(best.indices[0]))
        logprobs.append(round(float(best.values[0]), 5))
    return {"tokens": tokens, "logprobs": logprobs}


def bears_noise(model, prompt, tokens, logprobs):
    def error():
        logits = model(torch.tensor([prompt + tokens[:-1]])).logits[0, -len(tokens) :]
        noisy = logits.log_softmax(-1)[range(len(tokens)), tokens]
        return (noisy - torch.tensor(logprobs)).abs().max()

    def add_noise(_module, _inputs, output):
        return output * (1 + NOISE * torch.randn_like(output))

    torch.manual_seed(0)
    with ExitStack() as hooks:
        for name, module in model.named_modules():
            if isinstance(module, torch.nn.Linear) or name.endswith("norm"):
                hooks.enter_context(module.register_forward_hook(add_noise))
        return all(error() < MOST_NOISY_ERROR for _ in range(NOISY_RUNS))


def find_case(model, length):
    for seed in itertools.count():
        prompt = make_prompt(length, seed)
        found = answer(model, prompt)
        if found and bears_noise(model, prompt, **found):
            return {"length": length, "seed": seed, **found}


@torch.no_grad()
def main():
    lines = [f'"transformers": "{transformers.__version__}"']
    for name, layout in LAYOUTS.items():
        with tempfile.TemporaryDirectory() as folder:
            digest = write_checkpoint(layout, make_tensors(layout), Path(folder))
            model = load_model(layout, Path(folder))
        cases = [find_case(model, length) for length in PROMPT_LENGTHS]
        lines.append(f'"{name}": {json.dumps({"digest": digest, "cases": cases})}')
    Path(__file__).with_name("layouts.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")


if __name__ == "__main__":
    main()
