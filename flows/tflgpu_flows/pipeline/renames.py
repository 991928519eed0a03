"""Keeps a zoo file without a `name` in its series when the file is renamed."""

from pathlib import Path

from tflgpu_flows.config.run_config import RunConfig
from tflgpu_flows.config.series import series_of
from tflgpu_flows.config.zoo_file import read_zoo_file
from tflgpu_flows.regressions.runs import read_runs
from tflgpu_flows.results.store import Store


def former_name(store: Store, config: RunConfig, name: str | None) -> str | None:
    """The name of a zoo file that is gone from the same folder, if this one's own has no series yet."""
    path = config.paths[0] if len(config.paths) == 1 else None
    if not isinstance(path, Path) or name != path.stem or read_zoo_file(path).name:
        return None
    names: dict[str, str] = {}  # Of the series that are named after a file which is gone.
    last_files: dict[str, Path] = {}  # By series, the most recent last.
    for run in read_runs(store):
        series, files = run["series"], list(map(Path, run["config"].get("paths", [])))
        if series == series_of(config, name):
            return None
        if len(files) == 1 and (file := files[0]).parent == path.parent and file.suffix.lower() == ".toml":
            if series == series_of(config, file.stem) and not file.exists():
                names[series] = file.stem
            last_files.pop(series, None)
            last_files[series] = file
    own = [series for series, file in last_files.items() if series in names and file == path]
    orphans = [series for series, file in last_files.items() if series in names and not file.exists()]
    return names[(own or orphans)[-1]] if own or orphans else None
