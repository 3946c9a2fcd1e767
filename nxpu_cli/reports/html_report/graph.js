// Draws the lines of a graph whose nodes stand one to a row, in running order.

const ROW = 46;
const LANE = 18;
const MARGIN = 22;
const WIDEST = 140;

function shape(tag, attributes) {
  const made = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) made.setAttribute(name, value);
  return made;
}

/** A node takes the first free lane, and keeps it down to its last reader. */
function assignLanes(nodes) {
  const lastReader = nodes.map((_, row) => row);
  nodes.forEach((node, row) => node.reads.forEach((from) => (lastReader[from] = row)));
  const busyUntil = [];
  const lanes = nodes.map((_, row) => {
    const free = busyUntil.findIndex((until) => until <= row);
    const lane = free < 0 ? busyUntil.length : free;
    busyUntil[lane] = lastReader[row];
    return lane;
  });
  return { lanes, count: busyUntil.length };
}

/** `devices[row]` is where that node runs, if known. A line between two devices is dashed. */
function drawLines(nodes, devices) {
  const { lanes, count } = assignLanes(nodes);
  const spacing = Math.min(LANE, WIDEST / count);
  const x = (row) => MARGIN + lanes[row] * spacing;
  const y = (row) => (row + 0.5) * ROW;
  const width = 2 * MARGIN + (count - 1) * spacing;
  const svg = shape("svg", { width, height: nodes.length * ROW, "aria-hidden": true });
  const edges = nodes.flatMap((node, to) =>
    node.reads.map((from) => {
      const bend = y(to) - ROW / 2;
      const path = shape("path", {
        d: `M${x(from)} ${y(from)} V${y(to - 1)} C${x(from)} ${bend} ${x(to)} ${bend} ${x(to)} ${y(to)}`,
      });
      const crosses = devices[from] && devices[to] && devices[from] !== devices[to];
      path.classList.toggle("transfer", Boolean(crosses));
      svg.append(path);
      return { from, to, path };
    }),
  );
  nodes.forEach((node, row) => {
    const [r, tone] = node.role === "op" ? [7, devices[row]?.kind ?? ""] : [5, "port"];
    svg.append(shape("circle", { cx: x(row), cy: y(row), r, class: tone }));
  });
  return { svg, width, edges };
}

