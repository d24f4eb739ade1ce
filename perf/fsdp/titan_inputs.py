"""A tokenizer and a text for torchtitan, whose wheel has neither."""

import json
import random
from pathlib import Path

from tokenizers import Tokenizer, models, pre_tokenizers

WORDS, LINES, LINE_WORDS = 67, 256, 64


def write(folder: Path) -> list[str]:
    """Returns torchtitan's flags for them. Each word is followed by the next."""
    (folder / "text").mkdir(parents=True)
    numbers = {f"w{number}": number for number in range(WORDS)}
    tokenizer = Tokenizer(models.WordLevel(numbers, unk_token="w0"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer.save(str(folder / "tokenizer.json"))
    with (folder / "text" / "train.jsonl").open("w") as file:
        for start in random.Random(0).choices(range(WORDS), k=LINES):
            words = (f"w{(start + place) % WORDS}" for place in range(LINE_WORDS))
            print(json.dumps({"text": " ".join(words)}), file=file)
    return [f"--model.hf_assets_path={folder}", f"--training.dataset_path={folder / 'text'}"]
