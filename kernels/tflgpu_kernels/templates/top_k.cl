{# What the two selections share. #}
{# Defines `order` for the `count` elements from `position` on, in the row that starts at `start`. #}
{% macro order_at(position, count, indent) %}
{% set ints = vector_of("int", count) %}
{% filter indent(indent, true) %}
{% if scalar == "float" %}
const union { {{ vector_of("float", count) }} real; {{ ints }} bits; } element = { {{ load("x", "start + " ~ position, count, false) }} };
const {{ ints }} size = element.bits & 0x7FFFFFFF;
const {{ ints }} order = size > 0x7F800000 ? ({{ ints }})INT_MIN : element.bits < 0 ? -size : size;
{% else %}
const {{ ints }} order = {{ load("x", "start + " ~ position, count, false) }};
{% endif %}
{% endfilter %}
{% endmacro %}
{% macro key(order, position) %}((long){{ order }} * 0x100000000L + (long)~(uint)({{ position }})){% endmacro %}
