{# Runs the caller's text for each `row` and `col` of a Grid. `per_row` is text that needs only `row`. #}
{% macro each_vector(grid, per_row="") %}
{% if grid.work_group %}
  const uint item = {{ global_id(0) }};
  if (item < {{ grid.rows * grid.vectors }}) {
    const int row = item / {{ grid.vectors }};
{{ per_row }}    {
      const int col = item % {{ grid.vectors }} * {{ grid.lanes }};
{{ caller() }}    }
  }
{% else %}
  const int first_row = {{ global_id(1) }} * {{ grid.rows_per_item }};
  const int first_vector = {{ "0" if grid.vectors_per_item == grid.vectors else "%s * %d" % (global_id(0), grid.vectors_per_item) }};
  for (int row = first_row; row < MIN(first_row + {{ grid.rows_per_item }}, {{ grid.rows }}); ++row) {
{{ per_row }}    #pragma unroll 1
    for (int v = first_vector; v < MIN(first_vector + {{ grid.vectors_per_item }}, {{ grid.vectors }}); ++v) {
{% if grid.columns % grid.lanes %}
      const int col = MAX(v * {{ grid.lanes }} - {{ -grid.columns % grid.lanes }}, 0);
{% else %}
      const int col = v * {{ grid.lanes }};
{% endif %}
{{ caller() }}    }
  }
{% endif %}
{% endmacro %}
