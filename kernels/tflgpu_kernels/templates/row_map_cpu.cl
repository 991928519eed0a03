{# One work-item takes whole rows, which stay in its cache after the first pass. #}
{% extends "kernel.cl" %}
{% from "grid.cl" import each_vector with context %}
{% block body %}
{% set floats = vector_of("float", lanes) %}
{% set spare = -extent % lanes %}
{% set chains = 4 if extent >= 8 * lanes else 1 %}
{% macro at(col, pass) %}
        const int col = {{ col }};
{% for statement in pass.vectors %}
        {{ statement }}
{% endfor %}
{% endmacro %}
{% call each_vector(grid) %}
{% for pass in passes %}
{% for statement in pass.scalars %}
      {{ statement }}
{% endfor %}
{% if pass.result %}
{% set acc = pass.result ~ "_acc" %}
      {{ floats }} {% for chain in range(chains) %}{{ acc }}{{ chain }} = {{ pass.neutral }}{{ ";" if loop.last else ", " }}{% endfor %}

{% if spare %}
      {
{{ at(0, pass) }}        {{ acc }}0 = (int{{ lanes }})({{ ([-1] * (lanes - spare) + [0] * spare) | join(", ") }}) ? {{ pass.term }} : {{ acc }}0;
      }
{% endif %}
      // The chains take turns, which hides the latency of combining.
      #pragma unroll {{ chains }}
      for (int start = {{ extent % lanes }}; start < {{ extent }}; start += {{ lanes }}) {
{{ at("start", pass) }}        const {{ floats }} next = {{ pass.combine % {"a": acc ~ 0, "b": pass.term} }};
{% for chain in range(chains) %}
        {{ acc }}{{ chain }} = {{ "next" if loop.last else acc ~ (chain + 1) }};
{% endfor %}
      }
{% for chain in range(1, chains) %}
      {{ acc }}0 = {{ pass.combine % {"a": acc ~ 0, "b": acc ~ chain} }};
{% endfor %}
      const {{ floats }} {{ pass.result }}_{{ lanes }} = {{ acc }}0;
{% for size in (8, 4, 2, 1) if size < lanes %}
{% set wider = "%s_%d" % (pass.result, size * 2) %}
      const {{ vector_of("float", size) }} {{ pass.result }}_{{ size }} = {{ pass.combine % {"a": wider ~ ".lo", "b": wider ~ ".hi"} }};
{% endfor %}
      const float {{ pass.result }} = {{ pass.result }}_1;
{% else %}
      #pragma unroll 1
      for (int start = {{ -spare }}; start < {{ extent }}; start += {{ lanes }}) {
{{ at("MAX(start, 0)" if spare else "start", pass) }}        {{ finish("row", "col", pass.term) }}
      }
{% endif %}
{% endfor %}
{% endcall %}
{% endblock %}
