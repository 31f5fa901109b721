"""From a model's name to generated text, in FP8. It needs `pip install '.[models]'`.

python examples/generate.py "Why is the sky blue?" --recipe blockwise
"""

import argparse

import torch

import fp8ir
from fp8ir.models.extras import require


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("question", nargs="?", default="What is the capital of France?")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a hub name or a folder")
    parser.add_argument("--recipe", default="rowwise", choices=["rowwise", "tensorwise", "blockwise"])
    parser.add_argument("--tokens", type=int, default=40, help="the most to generate")
    options = parser.parse_args()

    transformers = require("transformers")
    device = "cuda" if torch.cuda.is_available() else "cpu"
    tokenizer = transformers.AutoTokenizer.from_pretrained(options.model)
    model = transformers.AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.bfloat16)
    fp8ir.quantize_model(model, options.recipe).to(device)
    if device == "cuda":
        model.compile(backend="fp8ir")

    if tokenizer.chat_template:
        chat = [{"role": "user", "content": options.question}]
        prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")
    else:
        prompt = tokenizer(options.question, return_tensors="pt")
    generated = model.generate(**prompt.to(device), max_new_tokens=options.tokens, do_sample=False)
    print(tokenizer.decode(generated[0, prompt["input_ids"].shape[1] :], skip_special_tokens=True))


if __name__ == "__main__":
    try:
        main()
    except fp8ir.Fp8irError as error:
        raise SystemExit(f"error: {error}") from None
