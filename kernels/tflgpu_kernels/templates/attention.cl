{# What the two attention kernels share. #}
{# `count` elements that lie `stride` apart. #}
{% macro strided(pointer, at, stride, count) -%}
{% if stride == 1 or count == 1 -%}
{{ load(pointer, at, count, false) }}
{%- else -%}
(float{{ count }})({% for i in range(count) %}{{ ", " if i }}{{ load(pointer, "%s + %d" % (at, i * stride), 1) }}{% endfor %})
{%- endif %}
{%- endmacro %}
{# Defines `logit` from `head`, `row` and `col`. #}
{% macro logit(indent) %}
{% for statement in logits %}
{{ " " * indent }}{{ statement }}
{% endfor %}
{{ " " * indent }}{{ vector_of("float", key_lanes) }} logit = v{{ logits | length - 1 }};
{%- endmacro %}
