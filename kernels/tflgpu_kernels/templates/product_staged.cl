{# A matrix product inside the kernel of a loop: each work-item sums one vector, and neighbours read together. #}
{% extends "kernel.cl" %}
{% from "grid.cl" import each_vector with context %}
{% block body %}
{% call each_vector(grid) %}
      const int first = {{ "row / %d * %d + " % (op.width, op.depth * op.filters) if op.weights_per_image else "" }}col;
      {{ vector }} total = 0;
      #pragma unroll 8
      for (int k = 0; k < {{ op.depth }}; ++k)
        total += {{ load("x", "row * %d + k" % op.depth, 1) }} * {{ load_factor("weights", "first + k * %d" % op.filters) }};
      {{ finish("row", "col", "total") }}
{% endcall %}
{% endblock %}
