{% extends "kernel.cl" %}
{% from "grid.cl" import each_vector with context %}
{% block body %}
{% set _, height, width, channels = op.image %}
{% set per_row %}
    const int line = (uint)row / {{ op.output[1] }};
    const int image = (uint)line / {{ op.output[0] }};
    const float y = MIN(MAX(ys[line - image * {{ op.output[0] }}], 0.0f), {{ height - 1 }}.0f);
    const float u = MIN(MAX(xs[row - line * {{ op.output[1] }}], 0.0f), {{ width - 1 }}.0f);
    const int top = (int)y, left = (int)u;
    const int corner = ((image * {{ height }} + top) * {{ width }} + left) * {{ channels }};
    const int right = u > left ? {{ channels }} : 0;
    const int below = y > top ? {{ width * channels }} : 0;
{% endset %}
{% call each_vector(grid, per_row) %}
      const {{ vector }} a = {{ load("x", "corner + col") }};
      const {{ vector }} b = {{ load("x", "corner + right + col") }};
      const {{ vector }} c = {{ load("x", "corner + below + col") }};
      const {{ vector }} d = {{ load("x", "corner + below + right + col") }};
      const {{ vector }} upper = a + (b - a) * (u - left);
      const {{ vector }} lower = c + (d - c) * (u - left);
      {{ finish("row", "col", "upper + (lower - upper) * (y - top)") }}
{% endcall %}
{% endblock %}
