{# A work-item takes a part of a row. Its best keys so far are a heap with the lowest at the root, and one
   comparison with the root passes over a whole vector. #}
{% extends "kernel.cl" %}
{% from "grid.cl" import each_vector with context %}
{% from "top_k.cl" import order_at, key with context %}
{% block body %}
{# Puts `moved` at `hole`, or as far below as it belongs. The entry after the heap's last must be highest. #}
{% macro sift(hole, size, indent) %}
{% filter indent(indent, true) %}
int hole = {{ hole }};
for (int child = 2 * hole + 1; child < {{ size }}; child = 2 * hole + 1) {
  child += heap[child + 1] < heap[child];
  if (moved < heap[child]) break;
  heap[hole] = heap[child];
  hole = child;
}
heap[hole] = moved;
{% endfilter %}
{% endmacro %}
{% call each_vector(grid) %}
      const int part = row % {{ op.parts }}, start = row / {{ op.parts }} * {{ op.extent }};
      const int first = part * {{ op.span }}, stop = MIN(first + {{ op.span }}, {{ op.extent }});
      long heap[{{ op.count + 1 }}];
      heap[{{ op.count }}] = LONG_MAX;
      #pragma unroll 1
      for (int i = {{ op.count - 1 }}; i >= 0; --i) {
{{ order_at("first + i", 1, 8) }}        const long moved = {{ key("order", "first + i") }};
{{ sift("i", op.count, 8) }}      }
      int lowest = heap[0] >> 32;
      #pragma unroll 1
      for (int next = first + {{ op.count }}; next < stop; next += {{ along }}) {
        const int at = MIN(next, stop - {{ along }});
{{ order_at("at", along, 8) }}{% if along > 1 %}
        const int{{ along }} none = 0, bits = (int{{ along }})({% for index in range(along) %}{{ ", " if index }}{{ 2 ** index }}{% endfor %});
        const int{{ along }} higher{{ along }} = order > lowest ? bits : none;
{% for size in (8, 4, 2, 1) if size < along %}
        const {{ vector_of("int", size) }} higher{{ size }} = higher{{ size * 2 }}.lo | higher{{ size * 2 }}.hi;
{% endfor %}
{% else %}
        const int higher1 = order > lowest;
{% endif %}
        for (int left = higher1 >> (next - at) << (next - at); left; left &= left - 1) {
          // The exponent of the lowest bit that is set is its lane.
          const union { float real; int bits; } lowest_bit = { (float)(left & -left) };
          const int position = at + (lowest_bit.bits >> 23) - 127;
{{ order_at("position", 1, 10) }}          if (order <= lowest) continue;
          const long moved = {{ key("order", "position") }};
{{ sift(0, op.count, 10) }}          lowest = heap[0] >> 32;
        }
      }
      #pragma unroll 1
      for (int last = {{ op.count - 1 }}; last >= 0; --last) {
        {{ finish("row / %d" % op.parts, "part * %d + last" % op.count, "heap[0]") }}
        const long moved = heap[last];
        heap[last] = LONG_MAX;
{{ sift(0, "last", 8) }}      }
{% endcall %}
{% endblock %}
