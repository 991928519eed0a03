{# One work-item takes all the updates of a row, in their order, so the order of work-items changes nothing.
   In place, it is the work-item of the row's first update. #}
{% extends "kernel.cl" %}
{% from "grid.cl" import each_vector with context %}
{% block body %}
{% set rows = op.count if in_place else op.extent %}
{% set per_row %}
    const int slab = (uint)row / {{ rows }}, own = (uint)row % {{ rows }};
    const int target = {{ "indices[own]" if in_place else "own" }};
    int first = 0;
{% if op.ascending %}
    for (int left = {{ op.count }}; left > 1; left -= left / 2) first += indices[first + left / 2] < target ? left / 2 : 0;
    first += indices[first] < target;
{% else %}
    while (first < {{ op.count }} && indices[first] != target) ++first;
{% endif %}
{% endset %}
{% call each_vector(grid, per_row) %}
      {{ "if (first == own && WITHIN(target, %d)) " % op.extent if in_place }}{
        const int line = slab * {{ op.extent }} + target;
        {{ vector }} value = {{ load("x", "line * %d + col" % op.inner, via="out" if in_place else "x") }};
        for (int i = first; i < {{ op.count }}; ++i) {
          if (indices[i] != target) {{ "break" if op.ascending else "continue" }};
          const {{ vector }} update = {{ load("updates", "(slab * %d + i) * %d + col" % (op.count, op.inner)) }};
          value = {{ combine(op.combiner, "value", "update") if op.combiner else "update" }};
        }
        {{ finish("line", "col", "value") }}
      }
{% endcall %}
{% endblock %}
