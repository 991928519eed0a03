"""Tells a chat or any other service of a comparison. The address is a secret, and appears in no message."""

import html
import json
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field

import httpx
import tenacity

from tflgpu_flows.addresses import conceal
from tflgpu_flows.progress import plain
from tflgpu_flows.regressions.changes import Comparison
from tflgpu_flows.regressions.formats import as_json, headline
from tflgpu_flows.regressions.groups import Groups, counted
from tflgpu_flows.regressions.variants import Detail, variant_order
from tflgpu_flows.results.rows import Key

_ATTEMPTS, _TIMEOUT_SECONDS, _FIRST_PAUSE_SECONDS = 3, 10.0, 0.5
_ENTRIES, _DETAILS, _LINE_LENGTH, _TEXT_LENGTH = 12, 6, 280, 3900  # Slack cuts a message at 4,000 characters.


@dataclass(frozen=True)
class Troubles:
    """What is wrong with a run, whether or not it got worse."""

    unverified: str = ""
    failing: Mapping[Key, str] = field(default_factory=dict)  # With the cause.
    missed: Sequence[str] = ()  # Earlier runs whose results were never posted.


def notify(url: str, comparison: Comparison, troubles: Troubles | None = None) -> str | None:
    """Posts unless all is well and nothing was fixed. Returns why that failed, if it did."""
    troubles = troubles or Troubles()
    if not (comparison.regressions or comparison.fixes or any(vars(troubles).values())):
        return None
    payload = {"text": _text(comparison, troubles), "comparison": json.loads(as_json(comparison))}
    if troubles.unverified:
        payload["error"] = troubles.unverified
    if troubles.failing:
        payload["failing"] = [key._asdict() | {"message": cause} for key, cause in troubles.failing.items()]
    if troubles.missed:
        payload["missed"] = troubles.missed
    return _send(url, payload)


def notify_failure(url: str, cause: str) -> str | None:
    return _send(url, {"text": f"tflgpu could not finish the nightly run: {_quoted(cause)}", "error": cause})


def _send(url: str, payload: object) -> str | None:
    conceal(url := url.strip())  # A variable that was filled from a file ends in a newline.
    try:
        conceal(str(httpx.URL(url)))  # As httpx logs it.
        _post(url, payload)
    except httpx.HTTPStatusError as error:
        return f"the webhook answered with status {error.response.status_code}"
    except (httpx.InvalidURL, httpx.UnsupportedProtocol):
        return "the webhook's address is not an http or https URL"
    except Exception as error:  # Its own words may quote the address.
        return f"the webhook could not be reached ({type(error).__name__})"
    return None


def _may_pass(error: BaseException) -> bool:
    if isinstance(error, httpx.HTTPStatusError):
        return error.response.is_server_error or error.response.status_code in (408, 429)
    return isinstance(error, httpx.TransportError) and not isinstance(error, httpx.UnsupportedProtocol)


@tenacity.retry(
    retry=tenacity.retry_if_exception(_may_pass),
    stop=tenacity.stop_after_attempt(_ATTEMPTS),
    wait=tenacity.wait_exponential(_FIRST_PAUSE_SECONDS),
    reraise=True,
)
def _post(url: str, payload: object) -> None:
    with httpx.stream("POST", url, json=payload, timeout=_TIMEOUT_SECONDS) as response:
        response.raise_for_status()


def _text(comparison: Comparison, troubles: Troubles) -> str:
    regressed = {change.key for change in comparison.regressions if change.kind == "status"}
    failures = [troubles.unverified] if troubles.unverified else []
    if troubles.failing and not (regressed or failures):
        failures.append(f"{len({key.name for key in troubles.failing})} of its models did")
    lines = [f"tflgpu: the run failed, as {cause}" for cause in failures]
    lines.append(f"tflgpu {headline(comparison, _quoted)}")
    if troubles.missed:
        lines.append(f"No result was posted for the earlier runs {_quoted(', '.join(troubles.missed))}")
    failing = {key: cause for key, cause in troubles.failing.items() if key not in regressed}
    text, entries = "\n".join(lines), list(_entries(Groups(comparison), failing))
    for number, entry in enumerate(entries):
        if number == _ENTRIES or len(text) + len(entry) > _TEXT_LENGTH:
            return f"{text}\nand {len(entries) - number} more"
        text += f"\n{entry}"
    return text


def _entries(groups: Groups, failing: Mapping[Key, str]) -> Iterator[str]:
    for group in groups.regressions:
        state = "Worse" if group.worsened else "New" if group.is_new else "Still"
        yield _entry(state, group.label, group.details)
    by_model = defaultdict[str, dict[Key, str]](dict)
    for key in sorted(failing, key=variant_order):
        by_model[key.name][key] = failing[key]
    for name, causes in sorted(by_model.items()):
        label = f"{name} ({groups.variants.name(causes)})"
        yield _entry("Failing", label, groups.variants.details(causes.items()))
    for group in groups.fixes:
        yield _entry("Fixed", group.label, group.details)


def _entry(state: str, label: str, details: Sequence[Detail]) -> str:
    if len(details) == 1:
        return f"{state}: {_quoted(f'{label}: {details[0]}')}"
    lines = [_quoted(str(detail)) for detail in details[:_DETAILS]]
    if len(details) > _DETAILS:
        lines.append(f"and {counted(len(details) - _DETAILS, 'more variant')}")
    return "\n    ".join([f"{state}: {_quoted(label)}", *lines])


def _quoted(text: str) -> str:
    """Slack's mentions and links need `<`; other chats take a bare `@`."""
    text = plain(text).replace("`", "'").replace("@", "@\N{ZERO WIDTH SPACE}")
    return f"`{html.escape(text[:_LINE_LENGTH], quote=False)}`"
