{# What the gpu templates of a product share. They see it as [pixels, depth] × [depth, filters]. #}
{% from "packed.cl" import column_start with context %}

{% macro locate_work_group(op, groups_across, groups_down) %}
  const uint work_group = GROUP_ID({{ local_size[0] }});
  const int group_across = work_group % {{ groups_across }};
  const int group_down = work_group / {{ groups_across }} % {{ groups_down }};
  const int group = work_group / {{ groups_across * groups_down }} % {{ op.groups }};
  const int set = {{ "work_group / %d" % (groups_across * groups_down * op.groups) if op.weights_per_image else 0 }};
  const int first_row = set * {{ op.pixels }};
  const int first_col = group * {{ op.filters }};
{% endmacro %}

{# Declares where the weights of one vector of filters start. #}
{% macro locate_weights(op, set, filter) %}
{% if op.packing %}
  const int column = {{ set }} * {{ op.filters }} + {{ filter }};
  const int first_weight = {{ column_start("column", op.packing.words) }};
  const int first_block = {{ column_start("column", op.packing.blocks) }};
{% else %}
  const int first_weight = {{ set }} * {{ op.depth * op.groups * op.filters }} + {{ filter }};
{% endif %}
{% endmacro %}

{# That vector's weights at `k + offset` of the depth. If they are packed, both lie in the same word.
   If they are not, the vector may lie `shift` filters further on, and have any `width`. #}
{% macro weights_at(op, k, offset=0, shift=0, width=lanes) -%}
{% set packing = op.packing %}
{% if packing %}
{% set word = load("weights", "first_weight + (uint)(%s) / %d * %d" % (k, packing.per_word, panel)) %}
{% set block = "first_block + (uint)(%s) / %d * %d" % (k, packing.block, panel) %}
{% set place, low = "(int)((uint)(%s) %% %d + %d)" % (k, packing.per_word, offset), 32 - packing.bits %}
({{ convert("%s << (%d - %s * %d) >> %d" % (word, low, place, packing.bits, low), "int", "float", lanes) }}
{{- " - " + load_factor("zero_points", block) if packing.has_zero_points }}) * {{ load("scales", block) }}
{%- else %}
{{ load_factor("weights", "first_weight + (%s + %d) * %d + %d" % (k, offset, op.groups * op.filters, shift), width, width == lanes) }}
{%- endif %}
{%- endmacro %}

{# Declares where the window of output `pixel` starts. A pixel past the end repeats the last one. #}
{% macro locate_pixel(op, i, pixel) %}
{% set out_height, out_width = op.window.output %}
  const uint pixel{{ i }} = first_row + MIN({{ pixel }}, {{ op.pixels - 1 }});
{% if op.is_pointwise %}
  const int start{{ i }} = (pixel{{ i }} * {{ op.groups }} + group) * {{ op.channels }};
{% else %}
  const int top{{ i }} = (int)(pixel{{ i }} / {{ out_width }} % {{ out_height }}) * {{ op.window.stride[0] }} - {{ op.window.before[0] }};
  const int left{{ i }} = (int)(pixel{{ i }} % {{ out_width }}) * {{ op.window.stride[1] }} - {{ op.window.before[1] }};
  const int start{{ i }} = ((((int)(pixel{{ i }} / {{ out_width * out_height }}) * {{ op.height }} + top{{ i }}) * {{ op.width }} + left{{ i }})
      * {{ op.groups }} + group) * {{ op.channels }};
{% endif %}
{% endmacro %}

{# Declares how far position `k` of the depth lies from the start of a window. #}
{% macro locate_tap(op, k) %}
{% if op.is_pointwise %}
    const int within = {{ k }};
{% else %}
    const uint tap = (uint)({{ k }}) / {{ op.channels }};
    const int dy = tap / {{ op.window.size[1] }} * {{ op.window.dilation[0] }};
    const int dx = tap % {{ op.window.size[1] }} * {{ op.window.dilation[1] }};
    const int within = (dy * {{ op.width }} + dx) * {{ op.groups * op.channels }} + (int)((uint)({{ k }}) % {{ op.channels }});
{% endif %}
{% endmacro %}

{% macro in_image(op, i) -%}
{{ "WITHIN(top%d + dy, %d)" % (i, op.height) if op.window.leaves(0, op.height) else "true" }}
{{- " && WITHIN(left%d + dx, %d)" % (i, op.width) if op.window.leaves(1, op.width) else "" }}
{%- endmacro %}

{# `count` neighbouring inputs of pixel `i`. `in_words`, each is four signed bytes. #}
{% macro inputs_at(op, i, count, in_depth) -%}
{% set type, at = vector_of(factor, count), "start%d + within" % i %}
{% if in_words %}
{% set words = "((__global const int *)x)" %}
{% set loaded = "LOAD_ALIGNED(int, %d, %s + (%s))" % (count, words, at) if count > 1 else "%s[%s]" % (words, at) %}
!({{ in_depth }}) ? ({{ type }})0 : {{ in_image(op, i) }} ? {{ loaded }}{{ " ^ ~0x7F7F7F7F" if storage.x == "uchar" }} : ({{ type }})outside_word[0]
{%- else %}
{{ in_depth }} && {{ in_image(op, i) }} ? {{ load_factor("x", at, count) }} : ({{ type }})0
{%- endif %}
{%- endmacro %}

{# The result for a vector of filters. `excess` is what the weights' zero point has added to the sums. #}
{% macro corrected(op, sums, filter, excess=none) -%}
{{ sums }}{{ " - " + excess if excess and "zero_word" in storage }}
{{- " + " + load("starts", "set * %d + %s" % (op.groups * op.filters, filter)) if in_words and filter }}
{%- endmacro %}
