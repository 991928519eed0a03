{# What the templates of a PackedMatMul share. #}

{# Where a column starts in an operand that has `count` entries for each. `column` counts through the batch. #}
{% macro column_start(column, count) -%}
(uint)({{ column }}) / {{ panel }} * {{ count * panel }} + (uint)({{ column }}) % {{ panel }}
{%- endmacro %}
