{# A matrix product inside the kernel of a loop: each work-item sums one vector, and neighbours read together. #}
{% extends "kernel.cl" %}
{% from "grid.cl" import each_vector with context %}
{% from "product_gpu.cl" import locate_weights, weights_at with context %}
{% block body %}
{% call each_vector(grid) %}
{{ locate_weights(op, "row / %d" % op.width if op.weights_per_image else 0, "col") -}}
      {{ vector }} total = 0;
      #pragma unroll 8
      for (int k = 0; k < {{ op.depth }}; ++k)
        total += {{ load_factor("x", "row * %d + k" % op.depth, 1) }} * ({{ weights_at(op, "k") }});
      {{ finish("row", "col", "total") }}
{% endcall %}
{% endblock %}
