{# One work-item takes whole rows, which stay in its cache for the three passes. #}
{% extends "kernel.cl" %}
{% from "grid.cl" import each_vector with context %}
{% block body %}
{% set spare = -op.extent % lanes %}
{% set each = "for (int v = 0; v < %d; v += %d)" % (op.extent, lanes) %}
{% set at = "MAX(v - %d, 0)" % spare if spare else "v" %}
{% set term = load("x", "row * %d + %s" % (op.extent, at)) %}
{% call each_vector(grid) %}
      {{ vector }} peaks = -INFINITY, sums = 0;
      {{ each }} {
        const {{ vector }} value = {{ term }};
        peaks = MAX(peaks, value);
      }
      float peak = {{ lane("peaks", 0, lanes) }};
{% for index in range(1, lanes) %}
      peak = MAX(peak, {{ lane("peaks", index, lanes) }});
{% endfor %}
{% if keeps %}
      {{ vector }} kept[{{ (op.extent + spare) // lanes }}];
{% endif %}
      {{ each }} {
        sums += {{ "kept[v / %d] = " % lanes if keeps }}EXP({{ term }} - peak);
{% if spare %}
        if (v == 0) sums *= ({{ vector }})({{ ([1] * (lanes - spare) + [0] * spare) | join(", ") }});
{% endif %}
      }
      const float scale = 1 / ({% for index in range(lanes) %}{{ " + " if index }}{{ lane("sums", index, lanes) }}{% endfor %});
      {{ each }} {{ finish("row", at, ("kept[v / %d]" % lanes if keeps else "EXP(%s - peak)" % term) + " * scale") }}
{% endcall %}
{% endblock %}
