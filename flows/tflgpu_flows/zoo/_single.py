"""The model behind an argument of a command that takes single models."""

from contextlib import ExitStack
from pathlib import Path

from tflgpu_core._errors import InvalidModelError, UsageError
from tflgpu_core._limits import Limits
from tflgpu_flows.zoo._spelling import names_an_archive, split_member, stem, without_suffixes


def one_model(argument: Path) -> tuple[str, Path]:
    """The name and file of a model, of a bundle's only model, or of `bundle.task:member.tflite`."""
    path, member = split_member(argument.expanduser() if argument.parts[:1] == ("~",) else argument)
    if not names_an_archive(path.name):
        return path.stem, path
    # Imported late, so that a plain model does not wait for them.
    from tflgpu_flows._faults import some
    from tflgpu_flows.zoo._fetch import Fetcher, Source

    with ExitStack() as stack:
        first, *others = found = Fetcher(stack).fetch(Source(path, member), Limits())
    if others:
        members = [str(each.origin).removeprefix(f"{path}!") for each in found]
        raise UsageError(
            f"{path} holds {len(found)} models: {some(members, 30)}. Pick one, as in {path}:{members[0]}"
        )
    if first.problem:
        raise InvalidModelError(first.problem[1])
    part = first.part or without_suffixes(member or "")
    return f"{stem(path.name)}/{part}".rstrip("/"), first.path
