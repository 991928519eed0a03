{# A work-item takes a band of output lines. Each stage computes a line only when the next one needs it. #}
{% extends "entry.cl" %}
{% macro run(index, line) %}
{% set stage = stages[index] %}
{% set sizes = stage.kernel.global_size %}
#pragma unroll 1
for (uint part = 0; part < {{ sizes[0] }}; ++part)
  {{ name }}_stage{{ index }}({% for argument in stage.arguments %}{{ argument.format(line=line) }}, {% endfor %}part, {{ line }}{{ ", 0" * (sizes | length - 2) }});
{%- endmacro %}
{% block functions %}
{% for stage in stages %}
{{ stage.kernel.source | replace(name, "%s_stage%d" % (name, loop.index0)) }}
{% endfor %}
{% endblock %}
{% block body %}
{% set window, height = op.window, op.image[1] %}
  const int item = GLOBAL_ID(0);
  int ready = 0;
  #pragma unroll 1
  for (int line = item * {{ band }}; line < MIN((item + 1) * {{ band }}, {{ lines }}); ++line) {
{% if middle %}
    const int image = (uint)line / {{ window.output[0] }};
    const int top = (line - image * {{ window.output[0] }}) * {{ window.stride[0] }} - {{ window.before[0] }};
    ready = MAX(ready, image * {{ height }} + MAX(top, 0));
    #pragma unroll 1
    for (; ready < image * {{ height }} + MIN(top + {{ ring }}, {{ height }}); ++ready) {
      {{ run(0, "ready") | indent(6) }}
    }
{% endif %}
{% for index in range(middle, stages | length) %}
    {{ run(index, "line") | indent(4) }}
{% endfor %}
  }
{% endblock %}
