// Fills the page from the embedded data. All text enters as text nodes, never as markup.

const byId = (id) => document.getElementById(id);
const data = JSON.parse(byId("data").textContent);
const sources = new Map(data.sources);
const SHOWN_AT_FIRST = 6;
const PLOTTED_DECIBELS = 60;
const TOKENS =
  /(\/\/.*|@\w+|\b(?:alias|break|case|const|continue|continuing|default|else|enable|fn|for|if|let|loop|override|return|struct|switch|var|while)\b|\b\d[\w.]*)/;

/** The model on show, the row of its selected node, and what was drawn for it. */
const view = { model: null, selected: 0, rows: [], edges: [] };

function element(tag, classes, ...children) {
  const made = document.createElement(tag);
  made.className = classes;
  made.append(...children.flat().filter(Boolean));
  return made;
}

const chip = (text, tone = "") => element("span", `chip ${tone}`, text);
const code = (text, classes = "") => element("code", classes, text);
const pair = (left, right) => element("p", "pair", left, right);
const prose = (text) => text.split(/`([^`]*)`/).map((part, at) => (at % 2 ? code(part) : part));
const quiet = (text) => text && element("p", "quiet", prose(text));
const counted = (count, noun) => `${count.toLocaleString("en")} ${noun}${count === 1 ? "" : "s"}`;
const decibels = (value) => chip(`${value.toFixed(1)} dB`, value < 20 ? "warning" : "");
const percent = (share) => chip(`${(100 * share).toFixed(1)}%`);

function link(action, ...children) {
  return Object.assign(element("button", "link", ...children), { onclick: action });
}

/** Nothing, if there are no items. A long list is folded. */
function section(title, items) {
  if (!items?.length) return "";
  const rest = items.slice(SHOWN_AT_FIRST);
  const more = rest.length && element("details", "", element("summary", "", `${rest.length} more`), rest);
  return element("section", "", element("h2", "", title), items.slice(0, SHOWN_AT_FIRST), more);
}

function bringIntoView(child, parent) {
  const top = child.offsetTop - parent.scrollTop;
  if (top < 0 || top + child.offsetHeight > parent.clientHeight) {
    parent.scrollTop = child.offsetTop - parent.clientHeight / 2;
  }
}

const assignmentOf = (node) => view.model.placement?.ops[node.op];

function deviceOf(node) {
  return view.model.placement?.devices.find(({ name }) => name === assignmentOf(node)?.device);
}

function deviceChip(node) {
  const device = deviceOf(node);
  return device && chip(device.name, device.kind);
}

// Source

function highlighted(text) {
  return text.split(TOKENS).map((part, at) => {
    if (at % 2 === 0) return part;
    const kind = part.startsWith("//") ? "comment" : /^\d/.test(part) ? "number" : "keyword";
    return element("span", kind, part);
  });
}

function rowsByLine(file) {
  const rows = new Map();
  view.model.nodes.forEach((node, row) => {
    for (const { line } of node.places?.filter((place) => place.file === file) ?? []) {
      if (!rows.has(line)) rows.set(line, []);
      rows.get(line).push(row);
    }
  });
  return rows;
}

/** Shows a file, with the lines among `places` lit. A click on a line goes through its ops. */
function showSource(file, places) {
  if (!sources.has(file)) return;
  const lit = places.filter((place) => place.file === file).map(({ line }) => line);
  const rows = rowsByLine(file);
  const lines = Object.entries(sources.get(file)).map(([number, text]) => {
    const line = element("div", "line", highlighted(text));
    const ops = rows.get(Number(number));
    line.dataset.line = number;
    line.classList.toggle("lit", lit.includes(Number(number)));
    if (ops) {
      line.classList.add("used");
      line.onclick = () => select(ops.find((row) => row > view.selected) ?? ops[0], file);
    }
    return line;
  });
  byId("files").value = file;
  byId("source").replaceChildren(...lines);
  const first = lines.find((line) => Number(line.dataset.line) === lit[0]);
  if (first) bringIntoView(first, byId("source"));
}

const placeLink = (place, ...children) => link(() => showSource(place.file, [place]), ...children);

// The selected node

function tensorLine({ name, type, constant }) {
  return pair(element("span", "", code(name), constant && " ", constant && chip("constant")), code(type, "quiet"));
}

function declines(node) {
  const { declined = {}, rules } = assignmentOf(node) ?? {};
  return Object.entries(declined).map(([device, reason]) =>
    element(
      "div",
      "note warning",
      element("p", "", element("b", "", device), prose(`: ${reason}`)),
      quiet(rules[device].fix && `Fix: ${rules[device].fix}`),
      code(rules[device].rule, "quiet"),
    ),
  );
}

function showDetails(node) {
  const heading = element("div", "pair", element("h3", "", node.title), deviceChip(node) ?? chip(node.role));
  const noise = node.snr_db != null && pair("Signal to noise so far", decibels(node.snr_db));
  const subgraphs = Object.entries(node.subgraphs ?? {});
  byId("selected").replaceChildren(
    element("section", "", heading, noise, noise && pair("Adds to the outputs' noise", percent(node.noise_share))),
    section("Declined by", declines(node)),
    section("Operands", node.operands?.map(tensorLine)),
    section(node.role === "op" ? "Results" : "Tensor", node.results.map(tensorLine)),
    section("Options", node.options?.map((option) => element("pre", "", option))),
    ...subgraphs.map(([name, text]) => section(name, [element("pre", "", text)])),
  );
}

/** A port shows the steps of the op beside it. */
function stepsOf(row) {
  const { nodes, steps } = view.model;
  const node = nodes[row];
  const beside = nodes[node.reads[0]] ?? nodes.find((other) => other.reads.includes(row));
  const found = (node.steps ?? beside?.steps ?? []).map((at) => steps[at]).filter(Boolean);
  return found.length || Object.keys(steps).length > 1 ? found : Object.values(steps);
}

function select(row, file) {
  const node = view.model.nodes[row];
  if (!node) return;
  view.rows[view.selected].ariaSelected = false;
  view.rows[row].ariaSelected = true;
  view.selected = row;
  byId("graph").setAttribute("aria-activedescendant", view.rows[row].id);
  bringIntoView(view.rows[row], byId("graph"));
  for (const { from, to, path } of view.edges) path.classList.toggle("lit", from === row || to === row);

  const steps = stepsOf(row);
  const places = node.places ?? [];
  showDetails(node);
  byId("formulas").replaceChildren(
    ...steps.flatMap(({ title, formula, place }) => [
      link(() => showSource(place.file, places), quiet(title)),
      ...formula.split("\n").map((line) => element("pre", "", line)),
    ]),
  );
  showSource(file ?? (places[0] ?? steps[0]?.place)?.file ?? byId("files").value, places);
}

// The whole model

function nodeRow(node, row) {
  const name = node.role === "op" ? element("b", "", node.title) : `${node.role} ${node.title}`;
  const types = node.results.map(({ type }) => type.replace(/<.*/, "")).join(", ");
  const text = element("div", "", element("p", "", name), element("p", "quiet", code(types)));
  const made = element("div", "node", text, node.snr_db != null && decibels(node.snr_db), deviceChip(node));
  return Object.assign(made, { id: `node-${row}`, role: "option", onclick: () => select(row) });
}

function showGraph() {
  const { nodes } = view.model;
  const { svg, width, edges } = drawLines(nodes, nodes.map(deviceOf));
  Object.assign(view, { selected: 0, rows: nodes.map(nodeRow), edges });
  byId("graph").style.setProperty("--row", `${ROW}px`);
  byId("graph").style.setProperty("--gutter", `${width}px`);
  byId("graph").replaceChildren(svg);
  for (const row of view.rows) byId("graph").append(row);
}

function facts({ ops, bytes, verification, accuracy, placement }) {
  const passed = accuracy ? "verified before quantization" : "verified";
  return [
    verification.status === "passed" ? chip(passed, "good") : chip(`not verified (${verification.status})`, "warning"),
    chip(counted(ops.length, "op")),
    chip(counted(bytes, "byte")),
    ...(placement?.devices ?? []).map(({ name, kind, available }) =>
      chip(`${name}: ${available ? counted(placement.stats[name].dispatched, "op") : "unavailable"}`, kind),
    ),
  ];
}

function transferLine({ tensor, from, to, bytes, path, estimated_us }) {
  const row = view.model.nodes.findIndex((node) => node.results.some(({ name }) => name === tensor));
  const cost = `${counted(bytes, "byte")}, ${path}, an estimated ${estimated_us.toFixed(1)} µs`;
  return link(() => select(row), pair(code(tensor), `${from} → ${to}`), quiet(cost));
}

function noisiestOps() {
  const measured = [...view.model.nodes.entries()].filter(([, node]) => node.snr_db != null);
  return measured
    .sort(([, a], [, b]) => a.snr_db - b.snr_db)
    .map(([row, node]) => link(() => select(row), pair(code(node.results[0].name), decibels(node.snr_db))));
}

/** A column for each op, in running order. Its height is `share(node)`, from 0 to 1. */
function plot(title, share, describe) {
  const measured = [...view.model.nodes.entries()].filter(([, node]) => node.snr_db != null);
  const columns = measured.map(([row, node]) => {
    const bar = element("span", node.results[0].type.startsWith("i16") ? "wide" : "");
    bar.style.height = `${100 * Math.min(Math.max(share(node), 0), 1)}%`;
    const label = `${node.title}: ${describe(node)}`;
    return Object.assign(link(() => select(row), bar), { title: label, ariaLabel: label, tabIndex: -1 });
  });
  return columns.length > 1 ? [quiet(title), element("div", "plot", columns)] : [];
}

function noisePlots() {
  const most = view.model.nodes.reduce((largest, node) => Math.max(largest, node.noise_share ?? 0), 0) || 1;
  return [
    ...plot(`Signal to noise so far, from 0 to ${PLOTTED_DECIBELS} dB. Green is int16.`, (node) => node.snr_db / PLOTTED_DECIBELS, (node) => decibels(node.snr_db).textContent),
    ...plot(`Share of the outputs' noise, up to ${percent(most).textContent}.`, (node) => node.noise_share / most, (node) => percent(node.noise_share).textContent),
  ];
}

function outputFigures({ name, snr_db, worst_sample, worst_channel, parts }) {
  if (snr_db === null) return pair(code(name), "never finite");
  const details = [
    [`worst sample, number ${worst_sample.number}`, worst_sample],
    ...parts.map((part) => [part.where, part]),
    ...(worst_channel ? [[`worst channel, ${worst_channel.where}`, worst_channel]] : []),
  ];
  const lines = details.map(([label, each]) => pair(element("span", "quiet", label), decibels(each.snr_db)));
  return element("div", "", pair(code(name), decibels(snr_db)), lines);
}

function message(diagnostic) {
  const { level, message, file, line, help } = diagnostic;
  const note = element("div", `note ${level}`, element("p", "", prose(message)), quiet(help), quiet(file && `${file}:${line}`));
  return sources.has(file) ? placeLink(diagnostic, note) : note;
}

function showOverview({ assumptions, placement, accuracy }) {
  const messages = (level) => data.diagnostics.filter((each) => each.level === level).map(message);
  const basis = accuracy && counted(accuracy.samples, `${accuracy.data} sample`);
  byId("overview").replaceChildren(
    section("Assumed values", assumptions.map(({ flag, role, place }) => placeLink(place, pair(code(flag), chip(role))))),
    section("Transfers", placement?.transfers.map(transferLine)),
    section(`${accuracy?.precision} outputs, on ${basis}`, accuracy?.outputs.map(outputFigures)),
    section("Error, op by op", noisePlots()),
    section("Noisiest ops", noisiestOps()),
    section("Warnings", messages("warning")),
    section("Notes", messages("info")),
    element("section", "", quiet(data.compiler)),
  );
}

function nameOf({ file, signature }) {
  return data.models.filter((model) => model.file === file).length > 1 ? `${file}, ${signature}` : file;
}

function showModel(model) {
  view.model = model;
  document.title = `${nameOf(model)} – nxpu report`;
  byId("title").textContent = nameOf(model);
  byId("classified").textContent = byId("classified").title = model.classified_as;
  byId("facts").replaceChildren(...facts(model));
  byId("search").value = "";
  showGraph();
  showOverview(model);
  select(Math.max(model.nodes.findIndex((node) => node.role === "op"), 0));
}

/** Fades the nodes that do not match, and selects the next one from `start` that does. */
function search(start) {
  const wanted = byId("search").value.trim().toLowerCase();
  const found = [];
  view.model.nodes.forEach((node, row) => {
    const constants = node.operands?.filter(({ constant }) => constant) ?? [];
    const names = [...constants, ...node.results].map(({ name }) => name);
    const matches = [view.rows[row].textContent, ...names].join(" ").toLowerCase().includes(wanted);
    view.rows[row].classList.toggle("faded", !matches);
    if (matches) found.push(row);
  });
  select(found.find((row) => row >= start) ?? found[0]);
}

byId("models").append(...data.models.map((model) => new Option(nameOf(model))));
byId("models").hidden = data.models.length === 1;
byId("models").onchange = ({ target }) => showModel(data.models[target.selectedIndex]);
byId("files").append(...[...sources.keys()].map((file) => new Option(file, file)));
byId("files").onchange = ({ target }) => showSource(target.value, view.model.nodes[view.selected].places ?? []);
byId("search").oninput = () => search(view.selected);
byId("search").onkeydown = ({ key }) => {
  if (key === "Enter") search(view.selected + 1);
};
byId("graph").onkeydown = (event) => {
  const move = { ArrowUp: -1, ArrowDown: 1 }[event.key];
  if (!move) return;
  event.preventDefault();
  select(view.selected + move);
};
showModel(data.models[0]);
