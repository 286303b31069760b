"""Teach SmolVLM-256M-Instruct to see which of two ropes lies on top, on two CPU ranks.

The script draws its own pictures. After training, stock transformers asks the base and the export about new ones.

python examples/crossed_ropes.py [FOLDER]
"""

import json
import math
import random
import re
import sys
from pathlib import Path

import torch
from PIL import Image, ImageDraw
from transformers import AutoModelForImageTextToText, AutoProcessor

import plait

MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
ONE_TILE = {"do_image_splitting": False}  # by default a picture becomes 17 tiles, which is slow on a CPU
COLORS = ["red", "green", "blue", "yellow", "purple", "orange"]
QUESTION = "Two ropes cross. Which color has the one that lies on top?"
ASKING = {"role": "user", "content": [{"type": "image"}, {"type": "text", "text": QUESTION}]}


def draw(path, rng):
    """Saves a picture of two ropes, and returns the color of the upper one."""
    picture = Image.new("RGB", (256, 256), "white")
    pen, colors, angle = ImageDraw.Draw(picture), rng.sample(COLORS, 2), rng.uniform(0, math.pi)
    x, y = rng.uniform(90, 166), rng.uniform(90, 166)
    for color in colors:
        angle += rng.uniform(0.9, 2.2)
        dx, dy, width = 300 * math.cos(angle), 300 * math.sin(angle), rng.randint(18, 34)
        pen.line((x - dx, y - dy, x + dx, y + dy), "black", width + 6)
        pen.line((x - dx, y - dy, x + dx, y + dy), color, width)
    picture.save(path)
    return colors[-1]


def write_rows(path, count):
    rng, rows = random.Random(path.stem), []
    for number in range(count):
        answer = draw(path.parent / (name := f"{path.stem}-{number}.png"), rng)
        rows.append({"images": [name], "messages": [ASKING, {"role": "assistant", "content": f"{answer.title()}."}]})
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def accuracy(name, rows, **processor_options):
    """An answer is right if the first color that it names is, however it is worded."""
    processor = AutoProcessor.from_pretrained(name, **processor_options)
    model = AutoModelForImageTextToText.from_pretrained(name, dtype=torch.float32)
    prompt, verdicts = processor.apply_chat_template([ASKING], add_generation_prompt=True), []
    for row in map(json.loads, rows.read_text().splitlines()):
        inputs = processor(text=prompt, images=[Image.open(rows.parent / row["images"][0])], return_tensors="pt")
        tokens = model.generate(**inputs, max_new_tokens=20, do_sample=False)[0, inputs["input_ids"].shape[1] :]
        named = re.search("|".join(COLORS), processor.decode(tokens).lower())
        verdicts.append(bool(named) and named[0] in row["messages"][1]["content"].lower())
    return sum(verdicts) / len(verdicts)


def main(folder):
    folder.mkdir(parents=True, exist_ok=True)
    rows, held_out = write_rows(folder / "train.jsonl", 192), write_rows(folder / "held-out.jsonl", 48)
    run = plait.train(
        {
            "model": {"name": MODEL},
            "data": {"train": str(rows), "image_processor": ONE_TILE},
            "layout": {"data": 2},
            "train": {"epochs": 1, "batch_size": 8, "device": "cpu"},
            "optimizer": {"lr": 5e-5, "warmup": 3},
            "output": {"dir": str(folder / "run")},
        }
    )
    before, after = accuracy(MODEL, held_out, **ONE_TILE), accuracy(run / "model", held_out)
    print(f"Right on held-out pictures: {before:.0%} before training, and {after:.0%} after.")


if __name__ == "__main__":
    main(Path(sys.argv[1] if sys.argv[1:] else "runs/crossed-ropes"))
