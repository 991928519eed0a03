"""Exports the full-size models of the benchmarks from Hugging Face, as today's tools write them.

    python3 -m venv exporter && exporter/bin/pip install torch litert-torch transformers ai-edge-quantizer
    exporter/bin/python benchmarks/export_models.py FOLDER

The exporter has an environment of its own, since it pins another LiteRT. Files that exist are kept.
"""

from __future__ import annotations

import argparse
from collections.abc import Callable
from pathlib import Path

import litert_torch
import torch
from ai_edge_quantizer import quantizer, recipe
from transformers import AutoModel

_PICTURE = (torch.zeros(1, 3, 224, 224),)
_TOKENS_AND_MASK = tuple(torch.ones(1, 64, dtype=torch.int32) for _ in range(2))
_SPECTROGRAM = (torch.zeros(1, 80, 3000),)
_RECIPES = {"dynamic_int8": recipe.dynamic_wi8_afp32, "static_int8": recipe.static_wi8_ai8}


class LastHiddenState(torch.nn.Module):
    def __init__(self, name: str, part: str = "") -> None:
        super().__init__()
        self.model = AutoModel.from_pretrained(name).get_submodule(part)

    def forward(self, *inputs: torch.Tensor) -> torch.Tensor:
        return self.model(*inputs).last_hidden_state


# How each is loaded, its inputs, and how it is quantised as well.
MODELS: dict[str, tuple[Callable[[], torch.nn.Module], tuple[torch.Tensor, ...], str | None]] = {
    "whisper_tiny_encoder": (lambda: LastHiddenState("openai/whisper-tiny", "encoder"), _SPECTROGRAM, None),
    "resnet18": (lambda: LastHiddenState("microsoft/resnet-18"), _PICTURE, "static_int8"),
    "dinov2_small": (lambda: LastHiddenState("facebook/dinov2-small"), _PICTURE, "dynamic_int8"),
    "minilm": (
        lambda: LastHiddenState("sentence-transformers/all-MiniLM-L6-v2"),
        _TOKENS_AND_MASK,
        "dynamic_int8",
    ),
}


def quantize(path: Path, kind: str, inputs: tuple[torch.Tensor, ...]) -> bytes:
    """Noise calibrates the ranges, which serves for timing and for equality, but not for accuracy."""
    tool, ranges = quantizer.Quantizer(str(path), _RECIPES[kind]()), None
    if tool.need_calibration:
        noise = [{f"args_{i}": torch.randn_like(x).numpy() for i, x in enumerate(inputs)} for _ in range(4)]
        ranges = tool.calibrate({"serving_default": noise})
    return bytes(tool.quantize(ranges).quantized_model)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("folder", type=Path)
    folder = parser.parse_args().folder
    folder.mkdir(parents=True, exist_ok=True)
    torch.manual_seed(0)
    for stem, (load, inputs, kind) in MODELS.items():
        if not (path := folder / f"{stem}.tflite").exists():
            litert_torch.convert(load().eval(), inputs).export(str(path))
        if kind and not (quantized := path.with_stem(f"{stem}_{kind}")).exists():
            quantized.write_bytes(quantize(path, kind, inputs))


if __name__ == "__main__":
    main()
