"""How much of a short DPO run's gain survives `trainer export --merge` into a bf16 base.

    python -m bench.merge_gain                       # SmolLM2-135M-Instruct, 30 steps at the default rate
    python -m bench.merge_gain train.max_steps=300 train.epochs=10

The gain is DPO's margin on held-out pairs. Transformers and PEFT score each model in fp32, so that only the stored
weights differ. It fails unless the merged model keeps 95% of the adapter's.
"""

import argparse
import json
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import peft
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from bench.comparison.workloads import SMOL
from trainer.checkpoint.store import find_checkpoint
from trainer.data.read.builtin import arithmetic
from trainer.export.write import export

HELD_OUT = 48
Pair = dict[str, list[dict[str, str]]]


def pairs() -> list[Pair]:
    """Word problems. The chosen answer shows its work, and the rejected one is another problem's."""
    chats = [json.loads(line)["messages"] for line in arithmetic().splitlines()]
    return [
        {
            "prompt": [{"role": "system", "content": "Answer."}, question],
            "chosen": [{"role": "assistant", "content": f"{answer['reasoning_content']} {answer['content']}"}],
            "rejected": [{"role": "assistant", "content": chats[number - 1][1]["content"]}],
        }
        for number, (question, answer) in enumerate(chats)
    ]


@torch.no_grad()
def preferences(model: Any, tokenizer: Any, held: list[Pair]) -> torch.Tensor:
    """[pairs], the chosen answer's log-probability less the rejected one's."""

    def logprob(prompt: list[dict[str, str]], answer: list[dict[str, str]]) -> float:
        first = len(tokenizer.apply_chat_template(prompt, add_generation_prompt=True)["input_ids"])
        tokens = tokenizer.apply_chat_template(prompt + answer, return_tensors="pt")["input_ids"]
        logits = model(tokens[:, :-1], logits_to_keep=tokens.shape[1] - first).logits[0]
        return -float(torch.nn.functional.cross_entropy(logits, tokens[0, first:], reduction="sum"))

    return torch.tensor([logprob(p["prompt"], p["chosen"]) - logprob(p["prompt"], p["rejected"]) for p in held])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("overrides", nargs="*", metavar="KEY=VALUE")
    rows, overrides = pairs(), parser.parse_args().overrides
    with tempfile.TemporaryDirectory() as name:
        data, run, merged = Path(name, "pairs.jsonl"), Path(name, "run"), Path(name, "merged")
        data.write_text("".join(json.dumps(row) + "\n" for row in rows[HELD_OUT:]))
        settings = [f"model.path={SMOL}", f"data.path={data}", f"run.dir={run}", "objective=dpo", "compile=off"]
        settings += ["train.batch_size=8", "train.max_steps=30", *overrides]
        subprocess.run([sys.executable, "-m", "trainer", "train", *settings], check=True)
        checkpoint = find_checkpoint(run)
        export(checkpoint, merged, merge=True)

        model = AutoModelForCausalLM.from_pretrained(checkpoint.base.folder, dtype=torch.float32)
        tokenizer, held = AutoTokenizer.from_pretrained(merged), rows[:HELD_OUT]
        reference = preferences(model, tokenizer, held)

        def margin(tuned: Any) -> float:
            return checkpoint.config.objective.beta * float((preferences(tuned, tokenizer, held) - reference).mean())

        adapted = peft.PeftModel.from_pretrained(model, run / "final")
        margins = {"The adapter": (gain := margin(adapted))}
        margins["trainer export --merge"] = kept = margin(AutoModelForCausalLM.from_pretrained(merged).float())
        model = adapted.merge_and_unload()
        for parameter in model.parameters():
            parameter.data.copy_(parameter.bfloat16())
        margins["Rounded to the nearest"] = margin(model)
    for label, value in margins.items():
        print(f"{label:<24} margin {value:.4f} = {value / gain:6.1%}")
    if kept < 0.95 * gain:
        sys.exit("The merge lost more than 5% of the gain.")


if __name__ == "__main__":
    main()
