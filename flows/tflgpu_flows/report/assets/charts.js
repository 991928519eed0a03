// Draws the charts of `widgets.py` with Plotly.
"use strict";
(() => {
  const SYMBOLS = ["circle", "square", "diamond", "triangle-up", "cross", "star"];
  const GLYPHS = { circle: "●", square: "■", diamond: "◆", "triangle-up": "▲", cross: "✚", star: "★", x: "✖" };
  const DASHES = ["solid", "dash", "dot", "dashdot"];
  const FEW_POINTS = 40;
  const colour = (name) => getComputedStyle(document.documentElement).getPropertyValue(`--${name}`).trim();

  // Plotly reads tags, entities, `%{…}` and `$…$` in its labels.
  const plain = (text) => String(text).replace(/[&<>%$]/g, (sign) => `&#${sign.charCodeAt(0)};`);
  const short = (text, length) => (text.length > length ? `${text.slice(0, length - 1)}…` : text);

  function axis({ title, scale }, values, upright) {
    const numbers = values.filter((value) => typeof value === "number");
    const low = Math.min(...numbers), high = Math.max(...numbers);
    const first = Math.floor(Math.log10(Math.min(...numbers.filter((value) => value > 0)))), last = Math.ceil(Math.log10(high));
    const margin = (high - low + 0.05) / 30;
    const instant = new Set(values).size === 1 && Date.parse(`${values[0]}Z`.replace(" ", "T"));
    const day = (offset) => new Date(instant + offset * 864e5).toISOString().slice(0, 19);
    const byScale = {
      log: { type: "log", exponentformat: "e", range: [first - 0.2, last + 0.2], dtick: Math.ceil((last - first) / 6) || 1, hoverformat: ".3~g" },
      date: { type: "date", showgrid: false, nticks: 5, tickangle: 0, hoverformat: "%Y-%m-%d %H:%M", ...(instant && { range: [day(-2), day(2)] }) },
      share: { tickformat: ".1~%", range: [Math.max(0, low - 0.05) - margin, Math.min(1, high + 0.05) + margin] },
      whole: { tickformat: ",d", ...(high - low < 8 && { dtick: 1 }) },
      category: { autorange: "reversed", showgrid: false, tickvals: values.map((_, i) => i), ticktext: values.map((text) => `${plain(short(text ?? "", innerWidth < 720 ? 18 : 40))} `) },
    };
    return {
      title: { text: plain(title ?? ""), standoff: 10, font: { size: 12 } }, automargin: true, zeroline: false,
      gridcolor: colour("soft"), linecolor: colour("line"), showline: !upright,
      ...(byScale[scale] ?? { rangemode: "tozero", hoverformat: ".3~g" }),
    };
  }

  function trace({ name, x, y, text, style, size, colour: own }, position, axes) {
    const index = own ?? position, tint = colour(`c${index % SYMBOLS.length}`);
    const common = { name: plain(short(name, 80)), x, y, hoverinfo: "x+y+text", hovertext: x.map((_, i) => [name, text?.[i]].filter(Boolean).map((line) => plain(short(line, 80))).join("<br>")) };
    const gaps = axes.y.scale === "log" ? { y: y.map((value) => (value > 0 ? value : null)) } : {};
    const byStyle = {
      line: {
        mode: x.length > FEW_POINTS ? "lines" : "lines+markers", cliponaxis: false,
        line: { color: tint, width: 2, dash: DASHES[index % DASHES.length] },
        marker: { size: 7, symbol: SYMBOLS[index % SYMBOLS.length] },
      },
      dots: { mode: "markers", cliponaxis: false, marker: { color: tint, size: size ?? 6, opacity: 0.7, line: { width: 0 } } },
      faults: { mode: "markers", marker: { color: colour("bad"), size: 10, symbol: "x" } },
      beyond: { mode: "markers", marker: { color: colour("bad"), size: 11, symbol: "triangle-up" } },
      limit: { connectgaps: true, mode: x.length > 1 ? "lines" : "markers", line: { color: colour("muted"), width: 1.25, dash: "dash" }, marker: { symbol: "line-ew-open", size: 16 } },
      bars: {
        type: "bar", orientation: "h", y: y.map((_, i) => i), text: x.map((value) => value || ""), textposition: "outside", cliponaxis: false,
        marker: { color: tint, pattern: { shape: index % 2 ? "/" : "", solidity: 0.2, size: 6, fillmode: "overlay" } },
      },
    };
    return { ...common, ...gaps, ...byStyle[style] };
  }

  // Plotly's own legend cuts off what is wider than the chart. This one wraps, and hides a line as that does.
  function legend(spec, traces, plot) {
    const entries = traces.map(({ line, marker, mode }, position) => {
      const { name, style } = spec.traces[position];
      const entry = Object.assign(document.createElement("button"), { ariaPressed: "true" }), key = document.createElement("i");
      key.style.color = marker.color ?? line.color;
      key.dataset.dash = mode?.includes("lines") ? line.dash : "";
      key.textContent = style === "bars" ? (marker.pattern.shape ? "▨" : "■") : GLYPHS[marker.symbol ?? "circle"] ?? "";
      entry.append(key, name);
      entry.onclick = () => {
        const visible = entry.ariaPressed !== "true";
        entry.ariaPressed = String(visible);
        Plotly.restyle(plot, { visible }, [position]);
      };
      return entry;
    });
    const made = Object.assign(document.createElement("div"), { className: "legend" });
    made.append(...entries);
    return made;
  }

  function draw(holder) {
    const spec = JSON.parse(holder.querySelector("script").textContent);
    const traces = spec.traces.map((one, position) => trace(one, position, spec));
    const bars = spec.y.scale === "category", all = (name) => spec.traces.flatMap((one) => one[name]);
    const times = all("x").sort(), marks = Object.entries(spec.marks ?? {}).filter(([x]) => x >= times[0]);
    const font = { family: getComputedStyle(document.body).fontFamily, size: 12, color: colour("muted") };
    const layout = {
      height: bars ? 80 + spec.traces[0].y.length * (10 + 13 * traces.length) : 280,
      margin: { l: 10, r: 16, t: 20, b: 10 }, font, paper_bgcolor: "rgba(0,0,0,0)", plot_bgcolor: "rgba(0,0,0,0)",
      xaxis: axis(spec.x, all("x"), false), yaxis: axis(spec.y, bars ? spec.traces[0].y : all("y"), true),
      showlegend: false,
      hovermode: "closest", hoverlabel: { bgcolor: colour("card"), bordercolor: colour("line"), font: { ...font, color: colour("text") } },
      dragmode: matchMedia("(pointer: coarse)").matches ? false : "zoom",
      shapes: marks.map(([x]) => ({ type: "line", x0: x, x1: x, yref: "paper", y0: 0, y1: 1, layer: "below", line: { color: colour("muted"), width: 1, dash: "dot" } })),
      annotations: marks.map(([x, lines]) => ({ x, y: 1, yref: "paper", yanchor: "bottom", yshift: -4, showarrow: false, text: "▼", hovertext: lines.map(plain).join("<br>") })),
    };
    const plot = holder.querySelector("div") ?? holder.appendChild(document.createElement("div"));
    holder.style.minHeight = plot.style.height = `${layout.height}px`;
    holder.parentNode.querySelector(".legend")?.remove();
    holder.before(legend(spec, traces, plot));
    Plotly.newPlot(plot, traces, layout, { displayModeBar: false, responsive: true });
  }

  const drawAll = () => document.querySelectorAll(".chart").forEach(draw);
  drawAll();
  matchMedia("(prefers-color-scheme: dark)").addEventListener("change", drawAll);
})();
