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
{% for statement in logit_steps %}
{{ " " * indent }}{{ statement }}
{% endfor %}
{{ " " * indent }}{{ vector_of("float", key_lanes) }} logit = v{{ logit_steps | length - 1 }};
{%- endmacro %}
{# Defines `weight` likewise. It is proportional to `head`, so that need not be normalised yet. #}
{% macro weight(indent) %}
{% for statement in weight_steps %}
{{ " " * indent }}{{ statement }}
{% endfor %}
{{ " " * indent }}{{ vector_of("float", key_lanes) }} weight = w{{ weight_steps | length - 1 }};
{%- endmacro %}
