{# `splits` work-items share a row, and join the parts of each reduction by a tree in local memory. #}
{% extends "kernel.cl" %}
{% block body %}
  const uint item = get_local_id(0);
  const int wanted = GROUP_ID({{ local_size[0] }}) * {{ local_size[0] // splits }} + item / {{ splits }}, split = item % {{ splits }};
  const int row = MIN(wanted, {{ rows - 1 }});
{% for pass in passes %}
{% for statement in pass.scalars %}
  {{ statement }}
{% endfor %}
{% set part, parts = pass.result ~ "_part", pass.result ~ "_parts" %}
{% if pass.result %}
  float {{ part }} = {{ pass.neutral }};
{% endif %}
  for (int col = split * {{ lanes }}; wanted < {{ rows }} && col < {{ extent }}; col += {{ splits * lanes }}) {
{% for statement in pass.vectors %}
    {{ statement }}
{% endfor %}
{% for index in range(lanes) if pass.result %}
    {{ part }} = {{ pass.combine % {"a": part, "b": lane(pass.term, index, lanes)} }};
{% else %}
    {{ finish("row", "col", pass.term) }}
{% endfor %}
  }
{% if pass.result and splits > 1 %}
  __local float {{ parts }}[{{ local_size[0] }}];
  {{ parts }}[item] = {{ part }};
{% for level in range(1, splits.bit_length()) %}
{% set half = splits // 2 ** level %}
  barrier(CLK_LOCAL_MEM_FENCE);
  if (split < {{ half }}) {{ parts }}[item] = {{ pass.combine % {"a": parts ~ "[item]", "b": "%s[item + %d]" % (parts, half)} }};
{% endfor %}
  barrier(CLK_LOCAL_MEM_FENCE);
  const float {{ pass.result }} = {{ parts }}[item - split];
{% elif pass.result %}
  const float {{ pass.result }} = {{ part }};
{% endif %}
{% endfor %}
{% endblock %}
