{# `splits` work-items share one reduction, and combine their parts in local memory. #}
{% extends "kernel.cl" %}
{% block body %}
  const uint group = GROUP_ID({{ local_size[0] }}), item = get_local_id(0);
  const int col = (group % {{ groups_across }} * {{ across }} + item % {{ across }}) * {{ lanes }};
  const int row = group / {{ groups_across }} * {{ down }} + item / {{ across * splits }};
  const int split = item / {{ across }} % {{ splits }};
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
  parts[item] = total;
{% for level in range(1, splits.bit_length()) %}
  barrier(CLK_LOCAL_MEM_FENCE);
  if (split < {{ splits // 2 ** level }}) {
    const {{ vector }} other = parts[item + {{ splits // 2 ** level * across }}];
    parts[item] = total = {{ combine(op.combiner, "total", "other") }};
  }
{% endfor %}
{% endif %}
  if (active && split == 0) {{ finish("row", "col", "total") }}
{% endblock %}
