"""What a user may say about a model's inputs."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class InputSpec:
    """Values are real ones: a quantised input gets them rounded to its grid."""

    # A name, or a position among the inputs. None is the only input, or all that a .npz file names.
    input: str | int | None = None
    files: tuple[Path, ...] = ()  # Their items feed consecutive steps. With none, values are drawn.
    # The limits of drawn values; for a picture black and white; for a sound its full scale.
    range: tuple[float, float] | None = None
    mean: tuple[float, ...] = ()  # A picture becomes (pixel - mean) / std, with pixels from 0 to 255.
    std: tuple[float, ...] = ()
    resize: str = "stretch"
    bgr: bool = False
