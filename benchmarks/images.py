"""Race plait against TRL on rows with pictures, and see whether ten times the pictures raise plait's peak."""

import argparse
import random
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image
from transformers import AutoConfig, AutoModelForImageTextToText, AutoProcessor

from benchmarks.contestants import DATA, Race, plait
from benchmarks.race import hold
from benchmarks.runner import run_once
from benchmarks.workloads import IGNORE, Row, in_groups, instruction_rows

SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
PICTURES_A_ROW, PHOTO_SIZE = (0, 1, 1, 1, 2), (640, 480)

_TRL = ("trl_images", "--micro-batch=1")
PEERS = {
    "SFTTrainer": _TRL,
    "SFTTrainer, compiled": (*_TRL, "--compile"),
}
RESERVES = {
    "SFTTrainer, two rows": (*_TRL, "--micro-batch=2"),
    "SFTTrainer, four rows": (*_TRL, "--micro-batch=4"),
    "SFTTrainer, recompute": (*_TRL, "--recompute"),
    "SFTTrainer, balanced": (*_TRL, "--balance"),
}


def smolvlm(folder: Path) -> str:
    """SmolVLM with one tile for a picture, where it would make 13 of a photo."""
    processor = AutoProcessor.from_pretrained(SMOLVLM, do_image_splitting=False, size={"longest_edge": 512})
    # TRL would train on the line break after a reply's stop token, and plait wouldn't.
    last_break = "<end_of_utterance>{% if not loop.last or add_generation_prompt %}{{ '\\n' }}{% endif %}"
    processor.chat_template = processor.chat_template.replace("<end_of_utterance>\n", last_break)
    processor.tokenizer.chat_template = processor.chat_template
    for part in (AutoModelForImageTextToText.from_pretrained(SMOLVLM), processor):
        part.save_pretrained(folder / "smolvlm")
    return str(folder / "smolvlm")


def picture_rows(model: str, count: int, folder: Path) -> list[Row]:
    """Chats of random words, with the lengths of instruction rows. Each picture is a JPEG file of its own."""
    processor, rng = AutoProcessor.from_pretrained(model), random.Random(0)
    vocabulary = processor.tokenizer.get_vocab()
    words = sorted(word[1:] for word in vocabulary if word[0] == "Ġ" and word[1:].isascii() and word[1:].isalpha())
    flops, rows = _flops_a_picture(AutoConfig.from_pretrained(model)), []
    for number, lengths in enumerate(instruction_rows(count)):
        asked = lengths["labels"].count(IGNORE)
        question, answer = (" ".join(rng.choices(words, k=k)) for k in (asked, len(lengths["labels"]) - asked))
        paths = [folder / f"{number}-{index}.jpg" for index in range(rng.choice(PICTURES_A_ROW))]
        photos = [_draw_photo(rng, path) for path in paths]
        prompt = [{"role": "user", "content": [*({"type": "image"} for _ in paths), _text(question)]}]
        completion = [{"role": "assistant", "content": [_text(answer)]}]
        start = _tokenize(processor, prompt, photos, add_generation_prompt=True)
        ids = _tokenize(processor, prompt + completion, photos)
        record = {"prompt": prompt, "completion": completion, "images": [*map(str, paths)]}
        labels = [IGNORE] * len(start) + ids[len(start) :]
        rows.append({"input_ids": ids, "labels": labels, "record": record, "vision_flops": flops * len(paths)})
    return rows


def _text(text: str) -> dict[str, str]:
    return {"type": "text", "text": text}


def _tokenize(processor: Any, messages: list[Any], photos: list[Image.Image], **options: bool) -> list[int]:
    text = processor.apply_chat_template(messages, **options)
    return list(processor(text=text, images=photos or None, add_special_tokens=False)["input_ids"][0])


def _draw_photo(rng: random.Random, path: Path) -> Image.Image:
    """Smooth noise, which takes as long to decode as a photo."""
    noise = np.random.default_rng(rng.getrandbits(32)).integers(256, size=(60, 80, 3), dtype=np.uint8)
    photo = Image.fromarray(noise).resize(PHOTO_SIZE, Image.Resampling.BICUBIC)
    photo.save(path, quality=90)
    return photo


def _flops_a_picture(config: Any) -> int:
    """Of the frozen tower's forward, and of the projector's forward and weight gradient."""
    tower = config.vision_config
    patches, width = (tower.image_size // tower.patch_size) ** 2, tower.hidden_size
    layer = 4 * width + 2 * tower.intermediate_size + 2 * patches
    by_patch = 3 * tower.patch_size**2 + tower.num_hidden_layers * layer + 2 * config.text_config.hidden_size
    return int(2 * patches * width * by_patch)


def flatness(model: str, folder: Path) -> str:
    """Each rank adds up several micro-batches in the smallest run too."""
    contestant, sizes = plait((*DATA, "layout.micro_batch_tokens=256")), ((2, 4), (20, 4), (2, 40))
    rows = [row for row in picture_rows(model, 40, folder) if len(row["record"]["images"]) == 1]
    row = min(rows, key=lambda own: abs(len(own["input_ids"]) - 160))

    def with_new_picture(number: int) -> Row:
        _draw_photo(random.Random(number), path := folder / f"flat-{number}.jpg")
        return row | {"record": row["record"] | {"images": [str(path)]}}

    rows = [with_new_picture(number) for number in range(max(count * size for count, size in sizes))]
    peaks = [run_once(contestant, model, in_groups(rows, size)[:count], warm_up=1).peak_mib for count, size in sizes]
    return "\n".join(
        f"{count:>3} steps of {size:>2} pictures: {peak:.0f} MiB, {peak / peaks[0] - 1:+.1%}"
        for (count, size), peak in zip(sizes, peaks, strict=True)
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--peers-python", required=True, help="a Python with requirements.txt installed")
    parser.add_argument("--peers", nargs="+", choices=PEERS | RESERVES, metavar="NAME", help="only these")
    parser.add_argument("--parts", nargs="+", choices=["race", "flatness"], default=["race", "flatness"])
    parser.add_argument("--rounds", type=int, default=2, help="runs of plait and of the finalists (default: 2)")
    parser.add_argument("--finalists", type=int, default=2, help="peers that go on after one round (default: 2)")
    parser.add_argument("--steps", type=int, default=5, help="timed steps, after one untimed (default: 5)")
    options = parser.parse_args()
    if min(options.rounds, options.finalists, options.steps) < 1:
        parser.error("--rounds, --finalists and --steps must be at least 1")
    with tempfile.TemporaryDirectory(prefix="plait-race-") as name:
        model = smolvlm(folder := Path(name))
        if "race" in options.parts:
            race = Race(
                smolvlm,
                lambda count: picture_rows(model, count, folder),
                DATA,
                PEERS,
                reserves=RESERVES,
                rounds=options.rounds,
                warm_up=1,
            )
            steps = in_groups(race.rows((1 + options.steps) * race.rows_per_step), race.rows_per_step)
            pictures = [[len(row["record"]["images"]) for row in step] for step in steps[1:]]
            print(f"images: the rows of the timed steps have {pictures} pictures", flush=True)
            print(hold(race, model, steps, options), end="\n\n", flush=True)
        if "flatness" in options.parts:
            print(flatness(model, folder))


if __name__ == "__main__":
    main()
