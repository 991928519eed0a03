{# What the templates of a PackedMatMul share. #}

{# Where a column starts in an operand that has `count` entries for each. `column` counts through the batch. #}
{% macro column_start(column, count) -%}
(uint)({{ column }}) / {{ panel }} * {{ count * panel }} + (uint)({{ column }}) % {{ panel }}
{%- endmacro %}

{# The steps at one place of a vector of words, as floats. #}
{% macro steps(words, place, bits) -%}
{{ convert("%s << (%d - (%s) * %d) >> %d" % (words, 32 - bits, place, bits, 32 - bits), "int", "float", lanes) }}
{%- endmacro %}
