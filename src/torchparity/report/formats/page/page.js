"use strict";
(() => {
  const FILTER_FROM = 16;
  const COLOURS = ["#2f6fd0", "#e07b1a", "#1a9a78", "#b04fb8", "#c9414b", "#8a7a2a", "#3aa5c9", "#777f8c"];
  const { sections, details } = JSON.parse(document.getElementById("content").textContent);
  const collator = new Intl.Collator("en", { numeric: true });

  // Strings become text nodes, never markup.
  function make(tag, properties = {}, ...children) {
    const element = Object.assign(document.createElement(tag), properties);
    element.append(...children.filter((child) => child));
    return element;
  }

  function command(text) {
    const code = make("code", {}, text);
    const copy = make("button", {}, "Copy");
    copy.onclick = async () => {
      getSelection().selectAllChildren(code);
      try {
        await navigator.clipboard.writeText(text);
        copy.textContent = "Copied";
      } catch {
        copy.textContent = "Selected";
      }
    };
    return [code, copy];
  }

  function article(detail) {
    const list = make("dl");
    const add = (name, ...content) => list.append(make("dt", {}, name), make("dd", {}, ...content));
    for (const name of ["repeat", "explain"]) if (detail[name]) add(name, ...command(detail[name]));
    for (const [name, text] of detail.facts ?? []) add(name, text);
    if (detail.log || detail.logText) {
      const link = detail.log && make("a", { href: detail.log }, "the log file");
      add("log", link, detail.logText && make("pre", {}, detail.logText.replace(/\x1b\[[0-9;]*m/g, "")));
    }
    const status = make("span", { className: `pill ${detail.tone}` }, detail.status);
    return make("article", {}, make("h3", {}, detail.id), make("p", { className: "cause" }, status, " ", detail.cause), list);
  }

  const dialog = document.querySelector("dialog");
  function open(indexes) {
    dialog.lastElementChild.replaceChildren(...indexes.slice(0, 20).map((index) => article(details[index])));
    dialog.showModal();
    dialog.scrollTop = 0;
    for (const log of dialog.querySelectorAll("pre")) log.scrollTop = log.scrollHeight;
  }
  dialog.addEventListener("click", ({ target, clientX: x, clientY: y }) => {
    const box = dialog.getBoundingClientRect();
    if (target === dialog && (x < box.left || x > box.right || y < box.top || y > box.bottom)) dialog.close();
  });

  function parseCell(cell) {
    const [text, order = null, tone = "", aside = "", opens = [], picture = ""] = typeof cell === "string" ? [cell] : cell;
    return { text, order, tone, aside, opens, picture };
  }

  function showCell({ text, tone, aside, opens, picture }, className) {
    if (picture) return make("td", {}, make("img", { src: `data:image/jpeg;base64,${picture}`, alt: "the example" }));
    const look = tone ? `pill ${tone}` : "link";
    let content = tone ? make("span", { className: look }, text) : text;
    if (opens.length) content = make("button", { className: look, onclick: () => open(opens) }, text);
    const cell = make("td", { className }, content, aside && " ", aside && make("small", {}, aside));
    // A narrow screen then scrolls the table, and does not break short names in the middle of a word.
    if (!tone && text.length > 8) cell.style.minWidth = `min(${Math.min(text.length, 20) + 3}ch, 36vw)`;
    return cell;
  }

  function compareCells(a, b) {
    return (a.order !== null && b.order !== null && a.order - b.order) || collator.compare(a.text, b.text);
  }

  const isStatus = (cell) => cell.tone && cell.opens.length;
  const searchText = (cell) => [cell.text, cell.aside, ...cell.opens.map((index) => details[index].cause ?? "")].join(" ");

  // Only one page of rows is in the document at a time, so a table of any length stays quick.
  function table({ headers, rows: raw, page_rows: pageRows }) {
    const rows = raw.map((row) => ({ cells: row.map(parseCell) }));
    const classes = headers.map((_, column) =>
      rows.some(({ cells }) => cells[column].order !== null && !isStatus(cells[column])) ? "number" : "");
    const statuses = new Set(rows.flatMap(({ cells }) => cells.filter(isStatus).map((cell) => cell.text)));
    const search = make("input", { type: "search", placeholder: "Filter", ariaLabel: "Filter the rows" });
    const status = make("select", { ariaLabel: "Status" }, new Option("any status", ""), new Option("not as expected", "!"),
      ...[...statuses].sort().map((name) => new Option(name)));
    const previous = make("button", { onclick: () => show(page - 1) }, "Previous");
    const next = make("button", { onclick: () => show(page + 1) }, "Next");
    const position = make("span", { className: "note position", role: "status" });
    const body = make("tbody");
    let matching = rows;
    let page = 0;

    function show(wanted) {
      page = wanted;
      const start = page * pageRows;
      const shown = matching.slice(start, start + pageRows);
      body.replaceChildren(...shown.map(({ cells }) => make("tr", {}, ...cells.map((cell, i) => showCell(cell, classes[i])))));
      const total = matching.length.toLocaleString("en");
      position.textContent = shown.length ? `${start + 1} to ${start + shown.length} of ${total}` : "no row matches";
      previous.hidden = next.hidden = matching.length <= pageRows;
      previous.disabled = page === 0;
      next.disabled = start + pageRows >= matching.length;
    }

    function filter() {
      const words = search.value.toLowerCase().split(/\s+/).filter(Boolean);
      const wanted = (cell) => (status.value === "!" ? cell.tone === "bad" : isStatus(cell) && cell.text === status.value);
      matching = rows.filter((row) => {
        if (words.length) row.text ??= row.cells.map(searchText).join(" ").toLowerCase();
        return words.every((word) => row.text.includes(word)) && (!status.value || row.cells.some(wanted));
      });
      show(0);
    }

    function sort(column) {
      const descending = heads[column].ariaSort === "ascending";
      for (const head of heads) head.ariaSort = null;
      heads[column].ariaSort = descending ? "descending" : "ascending";
      rows.sort(({ cells: { [column]: a } }, { cells: { [column]: b } }) =>
        !a.text - !b.text || (descending ? -1 : 1) * compareCells(a, b));  // Empty cells stay last.
      filter();
    }

    const heads = headers.map((header, column) =>
      make("th", { className: classes[column] }, header && make("button", { onclick: () => sort(column) }, header)));
    search.oninput = status.onchange = filter;
    show(0);
    const controls = (rows.length >= FILTER_FROM || rows.length > pageRows || statuses.size) &&
      make("div", { className: "controls" }, search, statuses.size && status, previous, next, position);
    const grid = make("table", {}, make("thead", {}, make("tr", {}, ...heads)), body);
    return make("div", { className: "table" }, controls, make("div", { className: "scroll" }, grid));
  }

  // A series keeps its colour in every chart.
  const series = new Map();
  function colourOf(name) {
    if (!series.has(name)) series.set(name, COLOURS[series.size % COLOURS.length]);
    return series.get(name);
  }

  function draw(element, { data, layout }) {
    const style = getComputedStyle(document.body);
    const colour = (name) => style.getPropertyValue(name).trim();
    const axis = { gridcolor: colour("--line"), zerolinecolor: colour("--line"), automargin: true };
    const look = {
      font: { family: style.fontFamily, color: colour("--ink"), size: 12 },
      paper_bgcolor: colour("--paper"),
      plot_bgcolor: colour("--paper"),
      margin: { t: 30, r: 20, b: 50, l: 60 },
      barmode: "overlay",
      showlegend: true,
      legend: { orientation: "h", x: 0, y: 1, yanchor: "bottom" },
      xaxis: { ...axis, ...layout.xaxis },
      yaxis: { ...axis, ticklabelstandoff: 6, ...layout.yaxis },
    };
    const modeBarButtons = [["toImage", "zoom2d", "pan2d", "resetScale2d"]];
    const traces = data.map((trace) => ({ ...trace, marker: { ...trace.marker, color: colourOf(trace.name) } }));
    Plotly.newPlot(element, traces, { ...layout, ...look }, { responsive: true, displaylogo: false, modeBarButtons });
  }

  function charts(views) {
    const holder = make("div", { className: "figures" });
    const choice = make("select", { ariaLabel: "Chart" }, ...views.map(({ label }) => new Option(label)));
    choice.onchange = () => {
      for (const element of holder.children) Plotly.purge(element);
      const { figures } = views[choice.selectedIndex];
      holder.replaceChildren(...figures.map(() => make("div")));
      figures.forEach((figure, index) => draw(holder.children[index], figure));
    };
    // The library comes last in the file, so that the tables need not wait for it.
    addEventListener("DOMContentLoaded", choice.onchange);
    matchMedia("(prefers-color-scheme: dark)").addEventListener("change", choice.onchange);
    const chooser = views[0].label && make("div", { className: "controls" }, choice);
    return make("div", { className: "charts" }, chooser, holder);
  }

  document.querySelectorAll("main > section").forEach((element, index) => {
    const { tables, views } = sections[index];
    const parts = tables.map(table);
    // A summary table stands above the charts, and the full table below them.
    if (views.length) parts.splice(tables.length > 1 ? 1 : 0, 0, charts(views));
    element.append(...parts);
  });
})();
