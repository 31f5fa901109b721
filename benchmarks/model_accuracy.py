"""What conversion costs a pretrained model, and FP8 a training run. It uses the GPU if there is one.

python -m benchmarks.model_accuracy
"""

import copy
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

import fp8ir
from fp8ir.models.extras import require
from fp8ir.models.scheme import RECIPES

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
QUESTION = "What is the capital of France?"
TEXTS = (
    "The town grew up around a bend in the river, where the water was shallow enough for carts to cross in summer. "
    "For two hundred years it lived on wool and grain, and most of its people never travelled farther than the next "
    "market. Then the railway came. Within a decade there were three mills, a bank and a school, and the population "
    "had doubled. The mills have since closed, but the old station is now a library, and on Saturdays the square "
    "still fills with farmers selling cheese, apples and honey.",
    "To make a simple loaf of bread, mix flour, water, salt and a little yeast in a large bowl, and leave the dough to "
    "rest for half an hour. Knead it until it is smooth, cover it with a cloth, and put it somewhere warm. When it has "
    "doubled in size, shape it gently and let it rise again. Bake it in a very hot oven for about forty minutes. The "
    "loaf is done when it sounds hollow if you tap the bottom, but it is best to let it cool before you cut it.",
    "Plants take in carbon dioxide through small openings in their leaves, and draw water up from the soil through "
    "their roots. Using the energy of sunlight, they turn these into sugar and release oxygen. Almost every animal "
    "depends on this process, either by eating plants or by eating other animals that do. In winter, when the days are "
    "short and the ground is frozen, many trees drop their leaves and live on what they stored during the summer.",
    "Anna had missed the last bus, so she decided to walk home along the coast road. It was colder than she had "
    "expected, and she wished that she had brought a coat. After a mile or so a car slowed down beside her, and she "
    "recognized her neighbour, who had been visiting his daughter in the city. He asked whether she would like a lift. "
    "They talked about the weather and the price of fuel, and she was in her kitchen making tea before eleven.",
)
STEPS, SYMBOLS = 200, 64


def pretrained(device: str) -> tuple[Any, Any]:
    transformers = require("transformers")
    model = transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    return model.to(device), transformers.AutoTokenizer.from_pretrained(MODEL)


@torch.no_grad()
def predictions(model: Any, tokenizer: Any) -> Tensor:
    """The log-probabilities that follow each token of the texts."""
    encoded = [tokenizer(text, return_tensors="pt").to(model.device) for text in TEXTS]
    return torch.cat([model(**each).logits[0].float().log_softmax(-1) for each in encoded])


def mean_kl(actual: Tensor, expected: Tensor) -> float:
    return float(F.kl_div(actual, expected, reduction="batchmean", log_target=True))


def answer(model: Any, tokenizer: Any, tokens: int) -> str:
    chat = [{"role": "user", "content": QUESTION}]
    prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt").to(model.device)
    generated = model.generate(**prompt, max_new_tokens=tokens, do_sample=False)
    return str(tokenizer.decode(generated[0, prompt["input_ids"].shape[1] :], skip_special_tokens=True))


def training_loss(recipe: str | None, device: str) -> float:
    """The mean of the last 20 steps of a small Llama under bf16 autocast, on fresh samples of a Markov chain."""
    transformers = require("transformers")
    torch.manual_seed(0)
    sizes = {"hidden_size": 64, "intermediate_size": 160, "num_hidden_layers": 2, "num_attention_heads": 4}
    config = transformers.LlamaConfig(vocab_size=SYMBOLS, initializer_range=0.1, **sizes)
    model = transformers.LlamaForCausalLM(config).to(device)
    if recipe:
        fp8ir.quantize_model(model, recipe, training=True, progress=False)
    # Only the linear layers of the blocks learn, so that the loss rests on the FP8 gradients.
    learning = [weight for name, weight in model.named_parameters() if name.endswith("_proj.weight")]
    optimizer, losses = torch.optim.AdamW(learning, lr=3e-3), []
    for ids in _samples(batch=4, length=32).to(device):
        with torch.autocast(device, torch.bfloat16):
            loss = model(input_ids=ids, labels=ids).loss
        model.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.detach())
    return float(torch.stack(losses[-20:]).mean())


def _samples(batch: int, length: int) -> Tensor:
    chances = (3 * torch.randn(SYMBOLS, SYMBOLS)).softmax(-1)
    symbols = [torch.randint(SYMBOLS, (STEPS * batch,))]
    for _ in range(length - 1):
        symbols.append(torch.multinomial(chances[symbols[-1]], 1)[:, 0])
    return torch.stack(symbols, -1).view(STEPS, batch, length)


def main() -> None:
    device = "cuda" if torch.cuda.is_available() else "cpu"
    original, tokenizer = pretrained(device)
    expected = predictions(original, tokenizer)
    original.bfloat16()
    print(f"{MODEL} in bf16, on {len(expected)} tokens, against float32")
    print(f"  unconverted: KL {mean_kl(predictions(original, tokenizer), expected):.4f}")
    for recipe in RECIPES:
        for weight_only in False, True:
            model = fp8ir.quantize_model(copy.deepcopy(original), recipe, weight_only=weight_only, progress=False)
            kl = mean_kl(predictions(model, tokenizer), expected)
            print(f"  {recipe}{', weight only' * weight_only}: KL {kl:.4f}  {answer(model, tokenizer, 12)!r}")
    print(f"Loss after {STEPS} steps")
    for training_recipe in None, *RECIPES:
        print(f"  {training_recipe or 'bf16'}: {training_loss(training_recipe, device):.4f}")


if __name__ == "__main__":
    main()
