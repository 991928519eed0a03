"""A unit of conversion: one file in one precision."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace

from tflgpu_core.conversion.proof.setting import ProofSetting
from tflgpu_core.options import LITERT_GPU, LITERT_PROFILE, ConvertOptions
from tflgpu_flows.results.rows import Key
from tflgpu_flows.zoo.entry import Entry


@dataclass(frozen=True)
class ConversionJob:
    """Becomes one row of `conversions`. The entry adds its signature, shapes, inputs and tolerances."""

    entry: Entry
    options: ConvertOptions
    setting: ProofSetting
    memory_limit_bytes: int | None = None
    signature: str = ""  # Set only if it takes that to tell the conversions of one model apart.
    run_id: str = ""
    number: int = 0
    fingerprint: str = ""

    @property
    def key(self) -> Key:
        profile, adapter = self.options.profile, self.setting.adapter
        device, target = adapter.name if adapter else "", LITERT_GPU if profile == LITERT_PROFILE else ""
        return Key(self.entry.name, self.signature, profile, self.options.precision, device, "", target)

    @property
    def label(self) -> str:
        return f"{self.key.name} ({self.options.precision})"

    @property
    def stem(self) -> str:
        """Names the job's part of the table."""
        return f"{self.run_id}-{self.number:06}"


def entries_to_convert(entries: Iterable[Entry]) -> Iterator[tuple[Entry, str]]:
    """Gives one entry for each file, with the signature for its key.

    A zoo has an entry for each signature, but one conversion covers them all. It takes shapes and inputs for
    one signature only, so a file is converted again for each further signature that has its own.
    """
    by_name = defaultdict[str, dict[object, list[Entry]]](dict)
    for entry in entries:
        by_name[entry.name].setdefault(entry.path, []).append(replace(entry, baseline=None))
    for files in by_name.values():
        chosen = [
            entry
            for same in files.values()
            for entry in [each for each in same if each.input_shapes or each.inputs] or same[:1]
        ]
        yield from ((entry, (entry.signature or "") if len(chosen) > 1 else "") for entry in chosen)
