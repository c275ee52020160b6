"""A folder with the files that the manual names, and a registry that maps its names to tiny stand-ins."""

import csv
import gzip
import json
import shutil

import numpy as np
from PIL import Image

from tests import tiny
from tests.support import COLOURS, QUESTIONS, toy_rows, write_lines
from zoo.conformance import tiny_checkpoint
from zoo.registry import read_registry

TOWER = {
    **{"model_type": "siglip_vision_model", "architectures": ["SiglipVisionModel"], "image_size": 32},
    **{"hidden_size": 24, "intermediate_size": 24, "num_attention_heads": 2, "num_hidden_layers": 1},
    "patch_size": 8,
}
TEXT_FILES = ("rows", "train", "test", "unseen", "calibration", "new-rows", "text", "jevbench")
PHOTOS, HELD_OUT, CALIBRATION = range(24), range(24, 32), range(32, 40)


def write_stand_ins(folder, checkpoint):
    """Returns the registry. Where it keeps a built-in entry, such as a recipe, that is the real one."""
    bases = {
        **dict.fromkeys(["smollm2-135m", "smollm2-360m"], _six_layers(folder, "llama")),
        **dict.fromkeys(["qwen3.5-0.8b-chat", "qwen3.5-2b", "qwen3.5-27b"], checkpoint("qwen")),
        "minilm-l6": _six_layers(folder, "bert"),
        "flan-t5-base": checkpoint("t5"),
        "minicpm5-2b": checkpoint("minicpm"),
        "gemma-4-e2b": checkpoint("gemma"),
    }
    tower = {"plugin": "graft", "source": str(tiny.write_checkpoint(folder / "tower", "tower", TOWER))}
    siglip = {"plugin": "graft", "source": str(tiny.write_siglip(folder / "siglip"))}
    shutil.copytree(checkpoint("llama"), folder / "org" / "model")
    tiny_checkpoint(folder / "facebook" / "bart-base", "bart")
    _write_text(folder)
    _write_tables(folder)
    _write_photos(folder)
    _write_annotations(folder)
    datasets = {
        "strands-v19": {"train": "rows", "calibration": "calibration"},
        "strands-unseen": {"test": "unseen"},
        "ptr14-mix": {"train": "rows"},
        "strands-pope": {"test": "held-out"},
        "strands-naturalbench": {"test": "held-out"},
        "strands-naturalbench-calibration": {"calibration": "photo-calibration"},
    }
    return {
        "bases": {
            name: {"source": entry.source} for name, entry in read_registry().bases.items() if entry.pooling
        }
        | {name: {"source": str(source)} for name, source in bases.items()}
        | {"minilm-l6": {"source": str(bases["minilm-l6"]), "pooling": "mean"}},
        "vision": {"siglip2-base": {**siglip, "options": {"tokens": "quarters"}}, "siglip2-so400m": tower},
        "datasets": {
            name: {split: str(folder / f"{stem}.jsonl") for split, stem in parts.items()}
            for name, parts in datasets.items()
        }
        | {"starter": {"generator": "starter", "max_rows_per_family": 8}},
    }


def _six_layers(folder, family):
    return tiny.write_checkpoint(folder / family, family, {**tiny.CONFIGS[family], "num_hidden_layers": 6})


def _write_text(folder):
    for seed, name in enumerate(TEXT_FILES):
        write_lines(folder / f"{name}.jsonl", toy_rows(30 if name in ("rows", "train") else 9, seed))
    write_lines(folder / "requests.jsonl", [{"state": "a red ball", "questions": QUESTIONS}])
    (folder / "suite").mkdir()
    (folder / "suite" / "rows.jsonl.gz").write_bytes(gzip.compress((folder / "test.jsonl").read_bytes()))


def _write_tables(folder):
    tickets = [
        {"subject": f"Order {n}", "body": f"a {COLOURS[n % 3]} box, number {n}", "intent": COLOURS[n % 3]}
        | {"urgent": ["no", "yes"][n % 2], "stars": 1 + n % 3}
        for n in range(18)
    ]
    tables = {
        "tickets": tickets,
        "new": [{"subject": "Order 99", "body": "a red box"}],
        "boolq": [{"passage": "a red ball", "question": "is it red", "answer": True}],
    }
    for name, records in tables.items():
        with (folder / f"{name}.csv").open("w", newline="") as file:
            writer = csv.DictWriter(file, records[0])
            writer.writeheader()
            writer.writerows(records)


def _photo(number):
    return f"COCO_train2014_{number:012}.jpg"


def _write_photos(folder):
    (folder / "train2014").mkdir()
    rows = []
    for n in (*PHOTOS, *HELD_OUT, *CALIBRATION):
        path = f"train2014/{_photo(n)}"
        Image.fromarray(np.random.default_rng(n).integers(0, 256, (32, 32, 3), np.uint8)).save(folder / path)
        rows.append({"state": "", "images": [path], "question": QUESTIONS["colour"], "label": COLOURS[n % 3]})
    shutil.copy(folder / path, folder / "shirt.jpg")
    parts = {"photos": PHOTOS, "held-out": HELD_OUT, "vqa": PHOTOS[::2], "coco": PHOTOS[1::2]}
    parts["photo-calibration"] = CALIBRATION
    for name, numbers in parts.items():
        write_lines(folder / f"{name}.jsonl", [rows[n] for n in numbers])
    captions = [{"image": rows[n]["images"][0], "caption": rows[n]["label"]} for n in PHOTOS]
    write_lines(folder / "captions.jsonl", captions)


def _write_annotations(folder):
    images = [{"id": n, "file_name": _photo(n), "width": 32, "height": 32} for n in PHOTOS]
    files = {
        "v2_OpenEnded_mscoco_train2014_questions": {
            "data_subtype": "train2014",
            "questions": [{"question_id": n, "image_id": n, "question": "Is it red?"} for n in PHOTOS],
        },
        "v2_mscoco_train2014_annotations": {
            "annotations": [
                {"question_id": n, "image_id": n, "question_type": "is it", "multiple_choice_answer": answer}
                | {"answers": [{"answer": answer}] * 10}
                for n, answer in zip(PHOTOS, ["yes", "no"] * len(PHOTOS), strict=False)
            ]
        },
        "v2_mscoco_train2014_complementary_pairs": [[n, n + 1] for n in PHOTOS[::2]],
        "instances_train2014": {
            "images": images,
            "categories": [{"id": 0, "name": "ball"}, {"id": 1, "name": "box"}],
            "annotations": [{"image_id": n, "category_id": n % 2, "area": 500, "iscrowd": 0} for n in PHOTOS],
        },
        "captions_train2014": {
            "images": images,
            "annotations": [{"image_id": n, "caption": "A box."} for n in PHOTOS],
        },
    }
    for name, content in files.items():
        (folder / f"{name}.json").write_text(json.dumps(content))
