// The pictures: tiles, groups of devices, graphs and the timeline.

const CHARACTER_WIDTH = 6.6;
const colour = (number, lightness = 82) => `hsl(${(210 + number * 137.5) % 360} 65% ${lightness}%)`;
const canvas = (width, height, ...children) => svg("svg", { width, height, viewBox: `0 0 ${width} ${height}` }, children);
const product = (numbers) => numbers.reduce((a, b) => a * b, 1);

// A coloured box. Its label is shown if it fits, and `title` on hovering.
function cell(x, y, width, height, fill, label, title) {
  const fits = height >= 12 && label.length * CHARACTER_WIDTH < width;
  return svg("g", { class: "cell" },
    svg("rect", { x, y, width, height, fill, "stroke-width": Math.min(1, width / 8, height / 8) }, svg("title", {}, title)),
    fits && svg("text", { x: x + width / 2, y: y + height / 2 }, label));
}

function listDevices(devices) {
  const isRun = devices.length > 2 && devices.every((device, at) => device === devices[0] + at);
  if (isRun) return `${devices[0]}-${devices.at(-1)}`;
  return devices.length > 8 ? `${devices.slice(0, 3)},\u2026` : devices.join(",");
}

// The array as a rectangle, with the devices that hold each tile. The last dimension that is cut runs
// across, and all before it run down; a lone cut first dimension runs down, as a matrix's rows do.
function drawTiles({ counts, holders }) {
  const last = counts.findLastIndex((count) => count > 1);
  const columns = last > 0 || counts.length === 1 ? counts[Math.max(last, 0)] : 1;
  const rows = holders.length / columns, width = 208 / columns, height = 104 / rows;
  return canvas(208, 104, holders.map((devices, tile) => cell(
    (tile % columns) * width, Math.floor(tile / columns) * height, width, height, colour(tile), listDevices(devices),
    `tile ${tile} of ${counts.join(" x ") || 1}, on devices ${listDevices(devices)}`)));
}

// The mesh, with its last axis across, and one colour for each group.
function drawGroups(report, row) {
  const shape = Object.values(report.mesh), isPermute = row.kind === "collective-permute";
  const columns = Math.min(shape.at(-1) ?? 1, report.devices > 1024 ? 64 : 32);
  const width = Math.min(isPermute ? 46 : 34, 448 / columns), height = Math.min(26, width);
  const groupOf = new Map(row.groups.flatMap((group, number) => (isPermute ? [group[0]] : group).map((d) => [d, number])));
  return canvas(columns * width, Math.ceil(report.devices / columns) * height, report.device_order.map((device, at) => {
    const group = row.groups[groupOf.get(device)];
    const label = isPermute && group ? group.join("\u2192") : `${device}`;
    const title = !group ? "sends nothing" : isPermute ? `sends to ${group[1]}` : `is in the group ${listDevices(group)}`;
    const fill = group ? colour(isPermute ? 0 : groupOf.get(device)) : "#ddd";
    return cell((at % columns) * width, Math.floor(at / columns) * height, width, height, fill, label, `device ${device} ${title}`);
  }));
}

// Nodes {x, y, lines, chosen, fill} of one size, and edges {from, to, label} between their numbers.
function drawGraph(nodes, edges, width, height) {
  const arrow = svg("marker", { id: "arrow", viewBox: "0 0 8 8", refX: 8, refY: 4, markerWidth: 7, markerHeight: 7, orient: "auto" },
    svg("path", { class: "arrow", d: "M0 0L8 4L0 8z" }));
  const lines = edges.map(({ from, to, label }) => {
    const { path, x, y } = route(nodes[from], nodes[to], width, height);
    return [svg("path", { class: "edge", d: path, "marker-end": "url(#arrow)" }), label ? svg("text", { x, y }, label) : null];
  });
  const boxes = nodes.map((node) => svg("g", { class: node.fill ? "cell" : node.chosen ? "node chosen" : "node" },
    svg("rect", { x: node.x, y: node.y, width, height, rx: 6, fill: node.fill ?? "none" }, svg("title", {}, node.lines.join("\n"))),
    node.lines.map((line, at) => svg("text",
      { x: node.x + width / 2, y: node.y + height / 2 + (at - (node.lines.length - 1) / 2) * 13, "font-weight": at ? 400 : 600 },
      shortened(line, Math.floor(width / CHARACTER_WIDTH))))));
  const extent = (key, size) => Math.max(...nodes.map((node) => node[key])) + size;
  return canvas(extent("x", width + 40), extent("y", height + 2), svg("defs", {}, arrow), lines, boxes);
}

// Neighbours are joined side to side. An edge that skips nodes in its row arches over them.
function route(from, to, width, height) {
  if (from.y !== to.y) {
    const [x1, x2] = [from.x + width / 2, to.x + width / 2];
    const [y1, y2] = from.y < to.y ? [from.y + height, to.y] : [from.y, to.y + height];
    const y = (y1 + y2) / 2;
    return { path: `M${x1} ${y1}C${x1} ${y} ${x2} ${y} ${x2} ${y2}`, x: (x1 + x2) / 2 + 28, y };
  }
  if (Math.abs(from.x - to.x) < 2 * width) {
    const [x1, x2] = from.x < to.x ? [from.x + width, to.x] : [from.x, to.x + width], y = from.y + height / 2;
    return { path: `M${x1} ${y}H${x2}`, x: (x1 + x2) / 2, y: y - 9 };
  }
  const [x1, x2, y] = [from.x + width * 0.75, to.x + width * 0.25, from.y];
  return { path: `M${x1} ${y}C${x1} ${y - 24} ${x2} ${y - 24} ${x2} ${y}`, x: (x1 + x2) / 2, y: y - 25 };
}

function drawNeighbourhood(graph) {
  const width = 150, height = 34, rows = new Map();
  for (const node of graph) rows.set(node.depth, [...(rows.get(node.depth) ?? []), node]);
  const top = Math.min(...rows.keys()), widest = Math.max(...[...rows.values()].map((row) => row.length));
  const nodes = graph.map((node) => {
    const row = rows.get(node.depth);
    const name = node.name.startsWith(node.opcode) ? node.name : `${node.opcode} ${node.name}`;
    const x = 2 + (row.indexOf(node) + (widest - row.length) / 2) * (width + 12);
    return { x, y: 2 + (node.depth - top) * (height + 18), lines: [name, node.shape], chosen: node.depth === 0 };
  });
  return drawGraph(nodes, graph.flatMap((node, to) => node.operands.map((from) => ({ from, to }))), width, height);
}

// A column for each mesh, with its stages below each other in program order.
function drawStages({ stages, edges }) {
  const taken = new Map(), numbers = new Map(stages.map((stage, number) => [stage.name, number]));
  const nodes = stages.map((stage) => {
    const row = taken.get(stage.mesh) ?? 0;
    taken.set(stage.mesh, row + 1);
    const lines = [stage.name, `mesh ${stage.mesh}, ${flops(stage.flops)}`];
    return { x: 2 + stage.mesh * 250, y: 34 + row * 96, lines, fill: colour(stage.mesh) };
  });
  const arrows = edges.map((edge) => ({ from: numbers.get(edge.source), to: numbers.get(edge.target), label: bytes(edge.bytes) }));
  return drawGraph(nodes, arrows.filter((edge) => edge.from !== undefined && edge.to !== undefined), 170, 42);
}

function drawTimeline({ meshes, makespan, tasks }) {
  const margin = 64, scale = 1100 / (makespan || 1), height = 30;
  const labels = Array.from({ length: meshes }, (_, mesh) => svg("text", { x: 28, y: (mesh + 0.5) * height }, `mesh ${mesh}`));
  return canvas(margin + 1100, meshes * height, labels, tasks.map((task) => cell(
    margin + task.start * scale, task.mesh * height, (task.end - task.start) * scale, height,
    colour(task.microbatch, task.kind === "backward" ? 66 : 86), `${task.kind[0].toUpperCase()}${task.microbatch}`,
    `${task.stage}, microbatch ${task.microbatch}`)));
}
