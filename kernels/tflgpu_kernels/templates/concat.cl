{% extends "kernel.cl" %}
{% from "grid.cl" import each_vector with context %}
{% block body %}
{% call each_vector(grid) %}
      {{ vector }} value;
{% for part, width, end in parts %}
      {{ "" if loop.first else "else " }}{{ "" if loop.last else "if (col < %d) " % end -}}
      value = {{ load(part, "row * %d + col - %d" % (width, end - width)) }};
{% endfor %}
      {{ finish("row", "col", "value") }}
{% endcall %}
{% endblock %}
