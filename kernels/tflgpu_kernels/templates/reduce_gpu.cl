{# The work-items along axis 1 share one reduction, and combine their parts in local memory. #}
{% extends "kernel.cl" %}
{% block body %}
{% set across, splits, down = local_size %}
  const uint group = get_group_id(0);
  const int col = (group % {{ groups_across }} * {{ across }} + get_local_id(0)) * {{ lanes }};
  const int row = group / {{ groups_across }} * {{ down }} + get_local_id(2);
  const int split = get_local_id(1);
  const bool active = col < {{ op.inner }} && row < {{ op.outer }};
  {{ vector }} total = {{ neutral(op.combiner) }};
  if (active) {
    #pragma unroll 4
    for (int i = split; i < {{ op.extent }}; i += {{ splits }}) {
      const {{ vector }} term = {{ load("x", "(row * %d + i) * %d + col" % (op.extent, op.inner)) }};
      total = {{ combine(op.combiner, "total", "term") }};
    }
  }
{% if splits > 1 %}
  __local {{ vector }} parts[{{ across * splits * down }}];
  const int mine = (get_local_id(2) * {{ splits }} + split) * {{ across }} + get_local_id(0);
  parts[mine] = total;
{% for level in range(1, splits.bit_length()) %}
  barrier(CLK_LOCAL_MEM_FENCE);
  if (split < {{ splits // 2 ** level }}) {
    const {{ vector }} other = parts[mine + {{ splits // 2 ** level * across }}];
    parts[mine] = total = {{ combine(op.combiner, "total", "other") }};
  }
{% endfor %}
{% endif %}
  if (active && split == 0) {{ finish("row", "col", "total") }}
{% endblock %}
