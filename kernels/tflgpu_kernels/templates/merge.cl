{# A key's place in the merged run is the number of larger keys, which a bisection of each run counts. #}
{% extends "kernel.cl" %}
{% from "grid.cl" import each_vector with context %}
{% block body %}
{% set span = [op.run * op.ways, op.extent] | min %}
{% call each_vector(grid) %}
      const int group = col / {{ span }};
      const int first = row * {{ op.extent }} + group * {{ span }};
      const int count = MIN({{ span }}, {{ op.extent }} - group * {{ span }});
      const {{ scalar }} key = {{ load("keys", "row * %d + col" % op.extent) }};
      int place = 0;
{% if op.run == 1 %}
      for (int i = 0; i < count; ++i) place += {{ load("keys", "first + i") }} > key;
{% else %}
      for (uint start = 0; start < count && place < {{ op.keep }}; start += {{ op.run }}) {
        int low = start;
        for (int left = MIN({{ op.run }}, count - low); left > 1; left -= left / 2) {
          low += {{ load("keys", "first + low + left / 2") }} > key ? left / 2 : 0;
        }
        place += low - start + ({{ load("keys", "first + low") }} > key);
      }
{% endif %}
      if (place < {{ op.keep }}) {{ finish("row", "group * %d + place" % op.keep, "key") }}
{% endcall %}
{% endblock %}
