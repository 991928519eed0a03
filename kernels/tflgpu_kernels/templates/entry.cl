{# The frame of a kernel that calls others as its stages. Its arguments are p0, p1, ... #}
{% block functions %}{% endblock %}
ENTRY({{ work_group }}, 1, 1)
void {{ name }}(
{% for type in pointers %}
    __global {{ type }} *p{{ loop.index0 }}, const int p{{ loop.index0 }}_at{{ " WORK_ITEM) {" if loop.last else "," }}
{% endfor %}
{% for type in pointers %}
  p{{ loop.index0 }} += p{{ loop.index0 }}_at;
{% endfor %}
{% block body %}{% endblock %}
}
