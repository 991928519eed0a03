{# One work-group runs a range of steps. A barrier after each stage lets the next one see its result. #}
{% extends "entry.cl" %}
{% macro at(address) -%}
p{{ address.pointer }}{{ " + %d" % address.offset if address.offset }}
{%- if address.walk %} + (step + {{ address.walk.lead }}) % {{ address.walk.rows }} * {{ address.walk.pitch }}{% endif %}
{%- endmacro %}
{% macro run(stages, indent, condition="") %}
{% filter indent(indent, true) %}
{% for stage in stages %}
{% if stage.kernel is defined %}
{% set sizes = stage.kernel.global_size %}
{% for axis in range(sizes | length) | reverse %}
#pragma unroll 1
for (uint id{{ axis }} = {{ "0" if axis else "item" }}; id{{ axis }} < {{ sizes[axis] }}; id{{ axis }} += {{ 1 if axis else work_group }})
{% endfor %}
  {{ name }}_stage{{ loop.index0 }}({% for address in stage.addresses %}{{ at(address) }}, {% endfor %}id{{ range(sizes | length) | join(", id") }});
{% else %}
for (uint i = item; {{ condition ~ " && " if condition }}i < {{ stage.size }}; i += {{ work_group }}) ({{ at(stage.traits) }})[i] = ({{ at(stage.source) }})[i];
{% endif %}
{% if work_group > 1 %}
barrier(CLK_GLOBAL_MEM_FENCE);
{% endif %}
{% endfor %}
{% endfilter %}
{% endmacro %}
{% block functions %}
{% for stage in body if stage.kernel is defined %}
{{ stage.kernel.source | replace(name, "%s_stage%d" % (name, loop.index0)) }}
{% endfor %}
{% endblock %}
{% block body %}
  const uint item = {{ "get_local_id(0)" if work_group > 1 else 0 }};
  const uint stop = p{{ pointers | length - 1 }}[1];
  uint step = p{{ pointers | length - 1 }}[0];
{{ run(before, 2, "step == 0") -}}
  #pragma unroll 1
  for (; step < stop; ++step) {
{{ run(body, 4) -}}
  }
{{ run(after, 2, "step == %d" % steps) -}}
{% endblock %}
