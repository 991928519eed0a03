"""The starter zoo as a folder of files that bear their models' names."""

from __future__ import annotations

import shutil
import tomllib
from pathlib import Path

from gpu_report.start import ROOT
from tflgpu_core.tflite.synthetic import recurrent_model

HEADLINE_MODEL = "hand_landmark_lite"


def starter_entries() -> dict[str, dict[str, object]]:
    """Each model's table in the zoo file, which is read here because the flows are not in the bundle."""
    models = tomllib.loads((ROOT / "configs/starter.toml").read_text())["models"]
    return {model.get("name") or Path(model["path"]).stem: model for model in models}


def write_synthetic_models(folder: Path) -> None:
    for name, entry in starter_entries().items():
        if isinstance(sizes := entry.get("synthetic"), dict):
            (folder / f"{name}.tflite").write_bytes(recurrent_model(**sizes))


def fetch_starter_zoo(folder: Path, names: tuple[str, ...] = ()) -> dict[str, str]:
    """Takes the models from the cache or the network, and says of the others why not."""
    from tflgpu_flows.zoo.load import open_zoo

    entries = open_zoo([], names=names).entries
    for entry in entries:
        if not entry.problem:
            shutil.copy(entry.path, folder / f"{entry.name}.tflite")
    return {entry.name: entry.problem[1] for entry in entries if entry.problem}
