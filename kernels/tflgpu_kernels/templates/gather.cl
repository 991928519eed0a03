{% extends "kernel.cl" %}
{% from "grid.cl" import each_vector with context %}
{% block body %}
{% set per_row %}
    const int slab = row / {{ op.count }};
    const long index = indices[slab / {{ op.outer }} * {{ op.count }} + row % {{ op.count }}];
    const bool valid = index >= 0 && index < {{ op.extent }};
{% endset %}
{% call each_vector(grid, per_row) %}
      {{ vector }} value = 0;
      if (valid) value = {{ load("x", "(slab * %d + (int)index) * %d + col" % (op.extent, op.inner)) }};
      {{ finish("row", "col", "value") }}
{% endcall %}
{% endblock %}
