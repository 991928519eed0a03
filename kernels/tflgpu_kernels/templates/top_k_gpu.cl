{# A work-group takes a part of a row, a batch at a time. The keys that beat the lowest of the best so far join
   those in a pool, where each finds its place by counting the higher ones. #}
{% extends "kernel.cl" %}
{% from "top_k.cl" import order_at, key with context %}
{% block body %}
{% set items = local_size[0] %}
  const int item = get_local_id(0), row = GROUP_ID({{ local_size[0] }}) / {{ op.parts }}, part = GROUP_ID({{ local_size[0] }}) % {{ op.parts }};
  const int start = row * {{ op.extent }}, first = part * {{ op.span }}, stop = MIN(first + {{ op.span }}, {{ op.extent }});
  __local long best[{{ op.count }}], pool[{{ op.count + batch }}];
  __local int pooled[1];
  if (item == 0) pooled[0] = 0;
  barrier(CLK_LOCAL_MEM_FENCE);
  #pragma unroll 1
  for (int seen = 0; seen < {{ op.span }}; seen += {{ batch }}) {
    const int kept = MIN(seen, {{ op.count }});
    const long lowest = seen >= {{ op.count }} ? best[{{ op.count - 1 }}] : LONG_MIN;
    for (int i = item; i < kept; i += {{ items }}) pool[i] = best[i];
    for (int position = first + seen + item; position < MIN(first + seen + {{ batch }}, stop); position += {{ items }}) {
{{ order_at("position", 1, 6) }}      const long key = {{ key("order", "position") }};
      if (key > lowest) pool[kept + atomic_inc(pooled)] = key;
    }
    barrier(CLK_LOCAL_MEM_FENCE);
    const int size = kept + pooled[0];
    for (int i = item; i < size; i += {{ items }}) {
      const long key = pool[i];
      int place = i < kept ? i : 0;
      for (int other = i < kept ? kept : 0; other < size; ++other) place += pool[other] > key;
      if (place < {{ op.count }}) best[place] = key;
    }
    barrier(CLK_LOCAL_MEM_FENCE);
    if (item == 0) pooled[0] = 0;
    barrier(CLK_LOCAL_MEM_FENCE);
  }
  for (int i = item; i < {{ op.count }}; i += {{ items }}) {{ finish("row", "part * %d + i" % op.count, "best[i]") }}
{% endblock %}
