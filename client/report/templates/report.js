"use strict";
// Users' text reaches the page only through textContent.
const byId = (id) => document.getElementById(id);
const data = JSON.parse(byId("data").textContent);
const records = data.rows.map(([name, step, module, place, state, remark, score, ...figures], order) => ({
  name, step, score, figures, order,
  module: data.texts[module], place: data.texts[place], state: data.texts[state], remark: data.texts[remark],
}));
// In the order of drawing, so that a finding lies on top.
const STATES = { fine: "fine", unchecked: "not checked", unmatched: "unmatched", inherits: "inherits", finding: "finding" };
let matching = records;
let selected = null;

const label = (record) => record.name + (record.step ? `, step ${record.step}` : "");
const count = (number, noun) => `${number.toLocaleString("en")} ${noun}${number === 1 ? "" : "s"}`;

function figure(number) {
  if (number === null || number === undefined) return "";
  if (number > 0.999 && number < 1) return number.toFixed(7);
  const plain = number === 0 || (Math.abs(number) >= 1e-3 && Math.abs(number) < 1e6);
  return plain ? String(Number(number.toPrecision(3))) : number.toExponential(1);
}

function span(className, text) {
  return Object.assign(document.createElement("span"), { className, textContent: text, title: text });
}

// The module tree. Only the lines in view are in the document.

const LINE_HEIGHT = 24;
const tree = byId("tree");
const opened = new Set([""]);
let root, lines;

function growTree() {
  const folder = (path, name, parent) => ({
    path, name, parent, depth: parent ? parent.depth + 1 : 0, children: [], size: 0, findings: 0, score: null,
  });
  root = folder("", "(all)", null);
  const folders = new Map([["", root]]);
  function folderAt(path) {
    if (!folders.has(path)) {
      const cut = path.lastIndexOf(".");
      const parent = folderAt(path.slice(0, Math.max(cut, 0)));
      folders.set(path, folder(path, path.slice(cut + 1), parent));
      parent.children.push(folders.get(path));
    }
    return folders.get(path);
  }
  for (const record of matching) {
    record.parent = folderAt(record.module);
    for (let above = record.parent; above; above = above.parent) {
      above.size += 1;
      above.findings += record.state === "finding";
      if (record.score !== null) above.score = Math.max(above.score, record.score);
    }
  }
  // Modules come before a folder's own records, which may be thousands.
  for (const record of matching) record.parent.children.push(record);
  return folders;
}

function listLines() {
  lines = [];
  (function add(line) {
    lines.push(line);
    if (line.children && opened.has(line.path)) line.children.forEach(add);
  })(root);
  byId("lines").style.height = `${lines.length * LINE_HEIGHT}px`;
  drawLines();
}

function drawLines() {
  const first = Math.max(0, Math.floor(tree.scrollTop / LINE_HEIGHT) - 10);
  byId("lines").replaceChildren(...lines.slice(first, first + 45).map((line, n) => lineElement(line, first + n)));
}

function lineElement(line, position) {
  const row = Object.assign(document.createElement("div"), { className: "row", onclick: () => choose(line) });
  const depth = line.children ? line.depth : line.parent.depth + 1;
  const name = span("name", line.children ? line.name : label(line));
  const remark = line.children
    ? count(line.size, "record") + (line.findings ? `, ${line.findings} at fault` : "")
    : line.remark;
  const place = span("place", line.place ?? "");
  place.textContent = place.title.split("/").pop();
  name.style.textIndent = `${depth * 1.1}em`;
  row.style.top = `${position * LINE_HEIGHT}px`;
  row.dataset.state = line.state ?? (line.findings ? "finding" : "fine");
  row.setAttribute("role", "treeitem");
  row.setAttribute("aria-level", depth + 1);
  row.setAttribute("aria-selected", line === selected);
  if (line.children) row.setAttribute("aria-expanded", opened.has(line.path));
  const figures = data.figures.map((_, n) => span("figure", figure(line.figures?.[n])));
  row.append(name, span("score", figure(line.score)), ...figures, span("remark", remark), place);
  return row;
}

function choose(line) {
  selected = line;
  if (line.children && !opened.delete(line.path)) opened.add(line.path);
  listLines();
  drawPlot();
}

function reveal(record) {
  if (!matching.includes(record)) search((byId("search").value = ""));
  for (let above = record.parent; above; above = above.parent) opened.add(above.path);
  choose(record);
  tree.scrollTop = (lines.indexOf(record) - 5) * LINE_HEIGHT;
  tree.scrollIntoView({ block: "nearest" });
}

function search(query) {
  const words = query.toLowerCase().split(/\s+/).filter(Boolean);
  const text = (r) => (r.text ??= [label(r), r.module, r.place, STATES[r.state], r.remark].join(" ").toLowerCase());
  matching = words.length ? records.filter((record) => words.every((word) => text(record).includes(word))) : records;
  opened.clear();
  for (const [path, folder] of growTree()) if (!path || words.length || folder.findings) opened.add(path);
  byId("matches").textContent = (words.length ? `${matching.length.toLocaleString("en")} of ` : "") + count(records.length, "record");
  tree.scrollTop = 0;
  listLines();
  drawPlot();
}

tree.onscroll = drawLines;
tree.onkeydown = (event) => {
  const move = { ArrowDown: 1, ArrowUp: -1 }[event.key];
  if (move) {
    const position = Math.min(Math.max(lines.indexOf(selected) + move, 0), lines.length - 1);
    selected = lines[position];
    const top = position * LINE_HEIGHT;
    tree.scrollTop = Math.min(Math.max(tree.scrollTop, top + LINE_HEIGHT - tree.clientHeight), top);
    drawLines();
    drawPlot();
  } else if (selected && ["Enter", " "].includes(event.key)) {
    choose(selected);
  } else {
    return;
  }
  event.preventDefault();
};

// The plot. Its height is logarithmic, with a lane above for faults that have no size, such as a NaN,
// and lanes below for exact results and for records that have no score.

const canvas = byId("plot");
const MARGIN = { left: 92, right: 18, top: 46, bottom: 72 };
const WHOLE = [0, Math.max(records.length - 1, 1)];
let range = WHOLE;
let [lowest, highest] = [data.limit ?? Infinity, data.limit ?? 0];
for (const { score } of records) if (score > 0) [lowest, highest] = [Math.min(lowest, score), Math.max(highest, score)];
if (!highest) [lowest, highest] = [1, 1];
highest = Math.floor(Math.log10(highest)) + 1;
lowest = Math.max(Math.min(Math.floor(Math.log10(lowest)), highest - 2), data.limit ? -4 : -17);

const plotWidth = () => canvas.clientWidth - MARGIN.left - MARGIN.right;
const floor = () => canvas.clientHeight - MARGIN.bottom;

function scales() {
  const [width, bottom] = [plotWidth(), floor()];
  const x = (order) => MARGIN.left + ((order - range[0]) / (range[1] - range[0])) * width;
  const height = (power) => bottom - ((Math.max(power, lowest) - lowest) / (highest - lowest)) * (bottom - MARGIN.top);
  const lanes = { top: MARGIN.top - 16, exact: bottom + 17, none: bottom + 34 };
  function y({ score, state }) {
    const atFault = state === "finding" || state === "inherits";
    if (atFault && (!score || score < data.limit)) return lanes.top;
    return score === null ? lanes.none : score ? height(Math.log10(score)) : lanes.exact;
  }
  return { x, y, height, lanes };
}

const inView = () => matching.filter(({ order }) => order >= range[0] && order <= range[1]);

function drawPlot() {
  const pen = canvas.getContext("2d");
  const style = getComputedStyle(document.body);
  const colour = (name) => style.getPropertyValue(`--${name}`);
  const { x, y, height, lanes } = scales();
  [canvas.width, canvas.height] = [canvas.clientWidth * devicePixelRatio, canvas.clientHeight * devicePixelRatio];
  pen.scale(devicePixelRatio, devicePixelRatio);
  Object.assign(pen, { font: "11px system-ui, sans-serif", textBaseline: "middle" });
  function write(text, left, top, textAlign, ink = "faint") {
    Object.assign(pen, { textAlign, fillStyle: colour(ink) }).fillText(text, left, top);
  }
  function rule(text, top, ink) {
    write(text, MARGIN.left - 10, top, "right", ink);
    Object.assign(pen, { fillStyle: colour(ink ?? "rule") }).fillRect(MARGIN.left, Math.round(top), plotWidth(), 1);
  }

  write(data.score, 10, 13, "left");
  const stride = Math.ceil((highest - lowest) / 7);
  for (let power = Math.ceil(lowest / stride) * stride; power <= highest; power += stride) {
    if (10 ** power !== data.limit) rule(Math.abs(power) < 3 ? String(10 ** power) : `1e${power}`, height(power));
  }
  if (data.limit) rule("allowance", height(Math.log10(data.limit)), "finding");
  rule("off the scale", lanes.top);
  rule("exact", lanes.exact);
  rule("no score", lanes.none);
  const rough = (range[1] - range[0]) / (plotWidth() / 90);
  const tick = [1, 2, 5, 10].map((n) => n * 10 ** Math.max(0, Math.floor(Math.log10(rough)))).find((n) => n >= rough);
  for (let order = Math.ceil(range[0] / tick) * tick; order <= range[1]; order += tick) {
    write(order.toLocaleString("en"), x(order), lanes.none + 20, "center");
  }

  const shown = inView();
  const size = shown.length > 5000 ? 2 : shown.length > 500 ? 3 : 4;
  function circle(record, radius) {
    pen.beginPath();
    pen.arc(x(record.order), y(record), radius, 0, 2 * Math.PI);
  }
  for (const state in STATES) {
    pen.fillStyle = colour(state);
    for (const record of shown) {
      if (record.state !== state) continue;
      if (state === "finding") {
        circle(record, 4.5);
        pen.fill();
      } else {
        pen.fillRect(Math.round(x(record.order) - size / 2), Math.round(y(record) - size / 2), size, size);
      }
    }
  }
  if (shown.includes(selected)) {
    circle(selected, 8);
    Object.assign(pen, { strokeStyle: colour("ink"), lineWidth: 1.5 }).stroke();
  }
  byId("whole").hidden = range === WHOLE;
}

function recordNear({ offsetX, offsetY }) {
  const { x, y } = scales();
  let [nearest, least] = [null, 14];
  for (const record of inView()) {
    const distance = Math.hypot(x(record.order) - offsetX, y(record) - offsetY) - 4 * (record.state === "finding");
    if (distance < least) [nearest, least] = [record, distance];
  }
  return nearest;
}

function zoom(to) {
  range = to;
  drawPlot();
}

let dragStart = null;
canvas.onpointerdown = (event) => {
  dragStart = event.offsetX;
  canvas.setPointerCapture(event.pointerId);
};
canvas.onpointermove = (event) => {
  const [tip, brush, at] = [byId("tip"), byId("brush"), event.offsetX];
  const record = dragStart === null ? recordNear(event) : null;
  tip.hidden = !record;
  brush.hidden = dragStart === null;
  Object.assign(brush.style, { left: `${Math.min(at, dragStart)}px`, width: `${Math.abs(at - dragStart)}px` });
  if (!record) return;
  const score = record.score === null ? "" : `${data.score}: ${figure(record.score)}`;
  tip.textContent = [label(record), record.module, score, record.remark].filter(Boolean).join("\n");
  const onLeft = at < canvas.clientWidth / 2;
  tip.style.inset = `${event.offsetY}px ${onLeft ? "auto" : `${canvas.clientWidth - at + 14}px`} auto ${onLeft ? `${at + 14}px` : "auto"}`;
};
canvas.onpointerup = (event) => {
  if (dragStart === null) return;
  const [left, right] = [dragStart, event.offsetX].sort((a, b) => a - b);
  const orderAt = (offset) => range[0] + ((offset - MARGIN.left) / plotWidth()) * (range[1] - range[0]);
  const [first, last] = [Math.max(Math.floor(orderAt(left)), 0), Math.min(Math.ceil(orderAt(right)), WHOLE[1])];
  const record = recordNear(event);
  canvas.onpointerleave();
  if (right - left > 5 && last > first) zoom([first, last]);
  else if (record) reveal(record);
};
canvas.onpointerleave = () => {
  dragStart = null;
  byId("tip").hidden = byId("brush").hidden = true;
};

byId("whole").onclick = () => zoom(WHOLE);
byId("search").oninput = (event) => search(event.target.value);
for (const button of document.querySelectorAll("button[data-record]")) {
  const record = records.find(({ name, step }) => name === button.dataset.record && step === Number(button.dataset.step));
  button.hidden = !record;
  button.onclick = () => reveal(record);
}
for (const [state, name] of Object.entries(STATES)) {
  const number = records.filter((record) => record.state === state).length;
  if (number) byId("legend").appendChild(span("", `${name}: ${number.toLocaleString("en")}`)).dataset.state = state;
}
byId("columns").append(
  span("name", "module or record"), span("score", data.score), ...data.figures.map((name) => span("figure", name)),
  span("remark", ""), span("place", "source"),
);
search("");
window.onresize = matchMedia("(prefers-color-scheme: dark)").onchange = drawPlot;
