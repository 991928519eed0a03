// Draws the tables of `widgets.py`. What comes from the data is only ever set as text.
"use strict";
(() => {
  const NOTHING = "–", SMALL_TABLE = 8, NARROW_TABLE = 3, SHOWN_LINKS = 3;
  const NUMERIC = new Set(["count", "number", "error", "share", "spark"]);
  const collator = new Intl.Collator("en", { numeric: true });

  function element(tag, properties, ...children) {
    const made = Object.assign(document.createElement(tag), properties);
    made.append(...children.filter((child) => child != null));
    return made;
  }

  function shape(tag, attributes, ...children) {
    const made = document.createElementNS("http://www.w3.org/2000/svg", tag);
    for (const [name, value] of Object.entries(attributes)) made.setAttribute(name, value);
    made.append(...children);
    return made;
  }

  function figure(value) {
    return Math.abs(value) >= 100 ? Math.round(value).toLocaleString("en") : value.toPrecision(3);
  }

  // The scale spans at least a fifth of the highest value, so that noise does not look like a trend.
  function sparkline(points) {
    const low = Math.min(...points), high = Math.max(...points), span = Math.max(high - low, high / 5) || 1;
    const at = points.map((value, i) => [(80 * i) / (points.length - 1), 11 - (18 * (value - (low + high) / 2)) / span]);
    const label = `From ${figure(points[0])} to ${figure(points.at(-1))}, over ${points.length} runs`;
    return shape("svg", { class: "spark", viewBox: "0 0 80 22", role: "img" },
      shape("title", {}, label),
      shape("polyline", { points: at.join(" ") }),
      shape("circle", { cx: 80, cy: at.at(-1)[1], r: 1.5 }));
  }

  function linked(cell, text) {
    const parts = text.split(/(?<=[_/;])/).flatMap((part, i) => [i ? element("wbr") : null, part]);
    return cell.href ? element("a", { href: cell.href }, ...parts) : element("span", {}, ...parts);
  }

  function links(cells) {
    const list = (some) => some.flatMap((cell, i) => [i ? ", " : null, linked(cell, cell.value ?? NOTHING)]);
    const rest = cells.slice(SHOWN_LINKS);
    const more = element("details", {}, element("summary", {}, `${rest.length} more`), ...list(rest));
    return [...list(cells.slice(0, SHOWN_LINKS)), rest.length ? more : null];
  }

  function content(kind, cell) {
    const { value } = cell;
    if (value == null || value === "") return [kind === "prose" ? "" : element("span", { className: "muted" }, NOTHING)];
    if (kind === "links") return links(cell.links);
    if (kind === "badge" || kind === "place") return [element("span", { className: `${kind} ${cell.tone}` }, value)];
    if (kind === "prose") return String(value).split("\n").map((line) => element("p", {}, linked({}, line)));
    if (typeof value !== "number") return [linked(cell, value)];
    if (kind === "spark") return [sparkline(cell.points)];
    if (kind === "share") {
      const fill = element("i", { style: `width: ${100 * Math.min(value, 1)}%` });
      const percent = Math.round(100 * value);
      const text = percent === 100 && value < 1 ? ">99%" : percent === 0 && value > 0 ? "<1%" : `${percent}%`;
      return [element("span", { className: "meter" }, fill), linked(cell, text)];
    }
    if (kind === "error" && value) return [value.toExponential(1)];
    if (value === 0) return [element("span", { className: "muted" }, "0")];
    return [kind === "number" ? figure(value) : value.toLocaleString("en")];
  }

  // On a phone a row becomes a card, in which each cell needs its own label.
  function drawCell(column, cell) {
    const made = element("td", { className: `as-${column.kind}` },
      ...content(column.kind, cell), cell.note ? element("small", {}, cell.note) : null);
    made.dataset.label = heading(column);
    made.classList.toggle("blank", (cell.value ?? "") === "" && !cell.note);
    return made;
  }

  function heading({ title, unit }) {
    return unit ? `${title} (${unit})` : title;
  }

  // A file has no meter or percent sign beside its figures, so its heading says what they are.
  function csvHeading({ title, unit, kind }) {
    return heading({ title, unit: [unit, kind === "share" && "fraction of 1"].filter(Boolean).join(", ") });
  }

  function asCell(raw) {
    if (Array.isArray(raw)) return { value: raw.map((link) => link.value).join(", "), links: raw };
    return raw !== null && typeof raw === "object" ? raw : { value: raw };
  }

  // Empty cells go last either way. In a numeric column, text is `inf` or `nan`, and counts as the largest.
  function comparing(index, kind, direction) {
    const rank = (value) => (typeof value === "number" ? value : Number.MAX_VALUE);
    return (first, second) => {
      const a = first[index].value, b = second[index].value;
      if (a == null || b == null) return (a == null) - (b == null);
      return direction * (NUMERIC.has(kind) ? rank(a) - rank(b) : collator.compare(a, b));
    };
  }

  // A spreadsheet would run text that starts like a formula, also where it splits at semicolons or lines.
  function csvField(value) {
    if (typeof value !== "string") return value ?? "";
    return `"${value.replace(/(^|[;\t\r\n])(?=[\s"]*[=+\-@＝＋－＠])|^(?=[\t\r])/g, "$1'").replaceAll('"', '""')}"`;
  }

  function download(name, columns, rows) {
    const fields = columns.flatMap((column, i) => {
      const head = csvHeading(column), { kind } = column;
      const main = [head, (row) => (kind === "spark" ? row[i].points?.join(" ") : row[i].value)];
      return rows.some((row) => row[i].note) ? [main, [`${head} note`, (row) => row[i].note]] : [main];
    });
    const lines = [fields.map(([head]) => head), ...rows.map((row) => fields.map(([, read]) => read(row)))];
    const text = lines.map((line) => `${line.map(csvField).join(",")}\r\n`).join("");
    const href = URL.createObjectURL(new Blob(["\ufeff", text], { type: "text/csv" }));
    element("a", { href, download: `${name}.csv` }).click();
    setTimeout(() => URL.revokeObjectURL(href), 60_000);
  }

  // A table's state is in the address alone, as in `#models.show=failing&models.sort=Latency (ms)`.
  // Controls write there, and they, the rows and the CSV are all set from there.
  const address = () => new URLSearchParams(location.hash.slice(1));

  function drawTable(holder) {
    const { name, page, columns, subsets, rows: raw } = JSON.parse(holder.firstElementChild.textContent);
    const rows = raw.map((row) => row.map(asCell));
    const words = rows.map((row) => row.map((cell) => `${typeof cell.value === "string" ? cell.value : ""} ${cell.note ?? ""}`).join(" ").toLowerCase());
    const read = (field) => address().get(`${name}.${field}`) ?? "";
    let shown = rows, current = 1;

    function write(fields) {
      const state = address();
      for (const [field, value] of Object.entries({ page: "", ...fields })) {
        if (value) state.set(`${name}.${field}`, value);
        else state.delete(`${name}.${field}`);
      }
      for (const [field, value] of [...state]) if (!value) state.delete(field); // An anchor.
      history.replaceState(null, "", `${location.href.split("#")[0]}${`#${state}`.replace(/^#$/, "")}`);
      update();
    }

    function menu(title, values, keeps) {
      const field = title.toLowerCase(), options = values.map((value) => new Option(value, value));
      const control = element("select", { ariaLabel: title, autocomplete: "off", onchange: () => write({ [field]: control.value }) },
        new Option(`${title}: all`, ""), ...options);
      return { field, control, keeps, offered: values.length > 1 };
    }

    const search = element("input", { type: "search", placeholder: "Filter…", ariaLabel: `Filter ${name}`, autocomplete: "off", oninput: () => write({ search: search.value }) });
    const members = new Map(Object.entries(subsets).map(([subset, positions]) => [subset, new Set(positions)]));
    const menus = [
      ...(members.size ? [menu("Show", [...members.keys()], (value, i) => members.get(value)?.has(i))] : []),
      ...columns.flatMap(({ title, facet }, index) => {
        const values = [...new Set(facet ? rows.map((row) => row[index].value) : [])].filter(Boolean).sort(collator.compare);
        return facet ? [menu(title, values, (value, i) => rows[i][index].value === value)] : [];
      }),
    ];
    const heads = columns.map(({ title, unit, kind }, index) =>
      element("th", { scope: "col", className: `as-${kind}` },
        element("button", { onclick: () => sort(index) }, title), unit ? element("small", {}, unit) : null));
    const button = (label, onclick) => element("button", { className: "button", onclick }, label);
    const turn = (to) => write({ page: to > 1 ? to : "" });
    const previous = button("Previous", () => turn(current - 1)), next = button("Next", () => turn(current + 1));
    const clear = button("Clear", () => write(Object.fromEntries(["search", ...menus.map(({ field }) => field)].map((field) => [field, ""]))));
    const tools = element("div", { className: "tools" }, search, ...menus.map(({ control }) => control), clear);
    const body = element("tbody"), count = element("span", { role: "status" });
    tools.hidden = rows.length <= SMALL_TABLE && !members.size;

    function sort(index) {
      const was = heads[index].ariaSort, descending = was ? was === "ascending" : NUMERIC.has(columns[index].kind);
      write({ sort: heading(columns[index]), order: descending ? "descending" : "" });
    }

    // A bookmark may name a value that no row has tonight. Its menu then shows it, above no rows.
    function setControls() {
      if (search.value !== read("search")) search.value = read("search");
      for (const { field, control, offered } of menus) {
        const value = read(field);
        if (![...control.options].some((option) => option.value === value)) control.add(new Option(value, value));
        Object.assign(control, { value, hidden: !offered && !value });
      }
      clear.hidden = !search.value && menus.every(({ control }) => !control.value);
      tools.hidden &&= clear.hidden;
    }

    function update() {
      setControls();
      const terms = search.value.toLowerCase().split(/\s+/), chosen = menus.filter(({ control }) => control.value);
      shown = rows.filter((_, i) => terms.every((term) => words[i].includes(term)) &&
        chosen.every(({ control, keeps }) => keeps(control.value, i)));
      const sorted = columns.findIndex((column) => heading(column) === read("sort")), descending = read("order") === "descending";
      heads.forEach((head, index) => { head.ariaSort = index !== sorted ? null : descending ? "descending" : "ascending"; });
      if (sorted >= 0) shown.sort(comparing(sorted, columns[sorted].kind, descending ? -1 : 1));
      current = Math.max(1, Math.min(Number.parseInt(read("page"), 10) || 1, Math.ceil(shown.length / page)));
      const start = (current - 1) * page, end = Math.min(start + page, shown.length), total = shown.length.toLocaleString("en");
      body.replaceChildren(...shown.slice(start, end).map((row) => element("tr", {}, ...row.map((cell, i) => drawCell(columns[i], cell)))));
      const paged = shown.length > page;
      count.textContent = !shown.length ? "No row matches" : paged ? `${start + 1}–${end} of ${total} rows` : `${total} row${shown.length > 1 ? "s" : ""}`;
      Object.assign(previous, { hidden: !paged, disabled: start === 0 });
      Object.assign(next, { hidden: !paged, disabled: end === shown.length });
    }

    holder.append(
      tools,
      element("div", { className: "scroll" }, element("table", { className: columns.length > NARROW_TABLE ? "wide" : "" },
        element("thead", {}, element("tr", {}, ...heads)), body)),
      element("div", { className: "pager" }, count, previous, next, button("Export CSV", () => download(name, columns, shown))));
    update();
    for (const event of ["hashchange", "pageshow"]) addEventListener(event, update);
  }

  document.querySelectorAll(".table").forEach(drawTable);
  for (const holder of document.querySelectorAll("[data-points]")) {
    holder.append(sparkline(holder.dataset.points.split(" ").map(Number)));
  }
})();
