{% extends "kernel.cl" %}
{% from "grid.cl" import each_vector with context %}
{% block body %}
{% set _, height, width, channels = op.image %}
{% set per_row %}
    const int line = (uint)row / {{ op.output[1] }};
    const int image = (uint)line / {{ op.output[0] }};
{% if scalar == "int" %}
    const int y = MIN(MAX(ys[line - image * {{ op.output[0] }}], 0), {{ (height - 1) * one }});
    const int u = MIN(MAX(xs[row - line * {{ op.output[1] }}], 0), {{ (width - 1) * one }});
    const int top = y / {{ one }}, left = u / {{ one }}, down = y % {{ one }}, across = u % {{ one }};
{% else %}
    const float y = MIN(MAX(ys[line - image * {{ op.output[0] }}], 0.0f), {{ height - 1 }}.0f);
    const float u = MIN(MAX(xs[row - line * {{ op.output[1] }}], 0.0f), {{ width - 1 }}.0f);
    const int top = (int)y, left = (int)u;
    const float down = y - top, across = u - left;
{% endif %}
    const int corner = ((image * {{ height }} + top) * {{ width }} + left) * {{ channels }};
    const int right = across > 0 ? {{ channels }} : 0;
    const int below = down > 0 ? {{ width * channels }} : 0;
{% endset %}
{% call each_vector(grid, per_row) %}
      const {{ vector }} a = {{ load("x", "corner + col") }};
      const {{ vector }} b = {{ load("x", "corner + right + col") }};
      const {{ vector }} c = {{ load("x", "corner + below + col") }};
      const {{ vector }} d = {{ load("x", "corner + below + right + col") }};
      const {{ vector }} upper = a * {{ one }} + (b - a) * across;
      const {{ vector }} lower = c * {{ one }} + (d - c) * across;
      {{ finish("row", "col", "upper * %d + (lower - upper) * down" % one) }}
{% endcall %}
{% endblock %}
