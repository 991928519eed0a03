"""Rewrites a file in rounds, until the profile finds nothing that has a cure.

Tensors keep their indices until the end, which lets the proof pair inner tensors with the original's.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Collection, Sized
from dataclasses import replace

from tflgpu_core.conversion.emitter.terms import past_the_limit
from tflgpu_core.conversion.rewriting import _in_place, _indices, _masks, _ports, _structure
from tflgpu_core.conversion.rewriting._sweep import AT_THE_EDGE, sweep
from tflgpu_core.conversion.rewriting.cures import EMITTED, choose_cure
from tflgpu_core.conversion.rewriting.draft import Draft, Lineage, Record
from tflgpu_core.conversion.rewriting.entries import Entry, Fault, Key
from tflgpu_core.conversion.rewriting.site import Cure
from tflgpu_core.planning.litert.node import Graph
from tflgpu_core.planning.open_dimensions import describe_binding
from tflgpu_core.tflite.dataflow import tensors_of
from tflgpu_core.tflite.editor import GraphEditor
from tflgpu_core.tflite.model import Operator

_Find = Callable[[Entry], Sized]
_Apply = Callable[[Entry, GraphEditor, Record], None]
_MOST_ROUNDS = 100  # Calls nest at most 64 deep, and each level may take one.
# What each step would act on, and the step. A round takes the first that has work, or else cures single ops.
_STEPS: tuple[tuple[_Find, _Apply], ...] = (
    (_ports.shared_outputs, _ports.separate_outputs),
    (_ports.repeated_names, _ports.rename_ports),
    (_structure.unread_faults, _structure.note_unread),
    (_ports.ports_to_adapt, _ports.adapt_ports),
    (_structure.calls_to_inline, _structure.inline_calls),
    (_structure.ops_to_fold, _structure.fold_constants),
    (_masks.huge_masks, _masks.limit_masks),
    (_indices.index_casts, _indices.keep_indices_whole),
)


def cure_all(start: Draft) -> Draft:
    """An op comes back if it grew past the limit, or if it only stayed on the CPU and a part still does."""
    draft = _in_rounds(start)
    while futile := _futile(draft):
        start.record.incurable |= futile
        draft = _in_rounds(start)
    has_own_shapes = all(entry.plan.has_own_shapes for entry in start.entries)
    if start.is_original and (draft is not start or not has_own_shapes):
        draft = draft if draft is not start else draft.after(*draft.edit())
        for plan in (entry.plan for entry in start.entries):
            if binding := describe_binding(plan.subgraph, plan.input_shapes, ()):
                draft.record.notes[f"open dimensions are fixed: {binding}"] = None
    return draft


def force(draft: Draft, keys: Collection[Key], cure: Cure, why: str) -> Draft:
    """Gives these ops another form, whatever the profile says of them."""
    fault, treatments = Fault("", "hazard", why), {}
    for entry in draft.entries:
        for node in Graph(entry.plan.scope).nodes:
            if (key := entry.key(node.operator)) in keys and (not cure.rewrite or cure.applies(node)):
                treatments[key] = cure, fault
    trial = replace(draft, record=draft.record.copy())
    vars(trial)["entries"] = draft.entries
    forced = sweep(trial, treatments)
    return draft if forced is trial else _in_rounds(forced)


def reason_to_stay(draft: Draft, entry: Entry, operator: Operator) -> str | None:
    """Why a faulty op has no cure."""
    return AT_THE_EDGE if _is_edge(entry, operator) else draft.record.incurable.get(entry.key(operator))


def _in_rounds(draft: Draft) -> Draft:
    for _ in range(_MOST_ROUNDS):
        if (following := _round(draft)) is draft:
            break
        draft = following
    return draft if draft.is_original else _step(draft, _in_place.unsafe_inputs, _in_place.copy_unsafe_inputs)


def _step(draft: Draft, find: _Find, apply: _Apply) -> Draft:
    if not (entries := [entry for entry in draft.entries if find(entry)]):
        return draft
    file, record = draft.edit()
    for entry in entries:
        apply(entry, file.graphs[entry.plan.subgraph.index], record)
    return draft.after(file, record)


def _round(draft: Draft) -> Draft:
    for find, apply in _STEPS:
        if (following := _step(draft, find, apply)) is not draft:
            return following
    treatments = {}
    for entry in (entry for entry in draft.entries if entry.faults):
        nodes = Graph(entry.plan.scope).nodes
        for index, faults in entry.faults.items():
            key = entry.key(nodes[index].operator)
            tried = draft.record.lineages.get(key, Lineage(key)).cures
            is_sound = not any(fault.name == "malformed" for fault in faults)
            if chosen := choose_cure(nodes[index], faults, tried) if is_sound else (EMITTED, faults[0]):
                treatments[key] = chosen
    return sweep(draft, treatments) if treatments else draft


def _is_edge(entry: Entry, operator: Operator) -> bool:
    scope, used = entry.plan.scope, tensors_of(entry.plan.subgraph, operator)
    return operator.name in ("RESHAPE", "CAST") and any(
        each.raw is None and (each.type == "INT64" or len(scope.shape(each.index)) > 4) for each in used
    )


def _futile(draft: Draft) -> dict[Key, str]:
    lineages = (
        draft.record.lineages.get(each.key(op))
        for each in draft.entries
        for op in each.plan.subgraph.operators
    )
    counts = Counter(lineage.origin for lineage in lineages if lineage)
    found = {
        key: past_the_limit(draft.options) for key, count in counts.items() if count > draft.options.max_ops
    }
    for entry in draft.entries:
        for index, faults in entry.faults.items():
            operator = entry.plan.subgraph.operators[index]
            lineage = draft.record.lineages.get(entry.key(operator))
            if lineage and lineage.was_harmless and not _is_edge(entry, operator):
                found[lineage.origin] = f"its other form needs {operator.name}, and {faults[0].sentence}"
    return {key: why for key, why in found.items() if key not in draft.record.incurable}
