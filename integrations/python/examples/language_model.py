"""Runs a GGUF language model in Transformers with its weights left quantized: generates, compares, and trains LoRA.

pip install quantjit torch transformers accelerate peft
python language_model.py MODEL.gguf [--device cuda]
"""

import argparse
from pathlib import Path

import peft
import torch
from accelerate import init_empty_weights
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

import quantjit.torch

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
parser.add_argument("model", type=Path)
parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
parser.add_argument("--source", help="a model on the Hub or in a folder, whose config and tokenizer replace the file's")
parser.add_argument("--prompt", default="The capital of France is")
parser.add_argument("--lesson", default="quantjit writes quantized matmul kernels at run time, for the exact device.")
arguments = parser.parse_args()
path: Path = arguments.model

source, options = (arguments.source, {}) if arguments.source else (path.parent, {"gguf_file": path.name})
config, tokenizer = AutoConfig.from_pretrained(source, **options), AutoTokenizer.from_pretrained(source, **options)
with init_empty_weights():
    model = AutoModelForCausalLM.from_config(config, dtype=torch.float32)
model = quantjit.torch.load_gguf(model, path, device=arguments.device).eval()

held = sum(tensor.nbytes for tensor in (*model.parameters(), *model.buffers()))
print(f"memory: {held / path.stat().st_size:.3f} times the file's {path.stat().st_size} bytes")

prompt = tokenizer(arguments.prompt, return_tensors="pt").to(arguments.device)
text = model.generate(**prompt, max_new_tokens=24, do_sample=False)
print(f"text: {tokenizer.decode(text[0])!r}")

# Transformers' own loader dequantizes every weight.
dequantized = AutoModelForCausalLM.from_pretrained(path.parent, gguf_file=path.name, config=config, dtype=torch.float32)
with torch.no_grad():
    got, wanted = model(text).logits.cpu(), dequantized(text.cpu()).logits
del dequantized
print(f"logits: NMSE {(got - wanted).square().sum() / wanted.square().sum():.1e} against the dequantized model")

torch.manual_seed(1)
student = peft.get_peft_model(model, peft.LoraConfig(r=8, target_modules=["q_proj", "v_proj"]))
optimizer = torch.optim.AdamW([weight for weight in student.parameters() if weight.requires_grad], 2e-3)
lesson = tokenizer(arguments.lesson, return_tensors="pt").input_ids.to(arguments.device)
for _ in range(5):
    loss = student(lesson, labels=lesson).loss
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    print(f"LoRA loss: {loss.item():.3f}")
