{% extends "kernel.cl" %}
{% from "grid.cl" import each_vector with context %}
{% block body %}
{% call each_vector(grid) %}
      {{ finish("row", "col") }}
{% endcall %}
{% endblock %}
