{% extends "kernel.cl" %}
{% from "grid.cl" import each_vector %}
{% block body %}
{% call each_vector(grid) %}
      {{ finish("row", "col") }}
{% endcall %}
{% endblock %}
