// The mouse, fingers and keys on the plot. `choose(line)` is called when the user selects a record.

function listenToPointer(plot, choose) {
  const [canvas, brush] = [plot.canvas, byId("brush")];
  let press = null; // Where a press began, and how exact its pointer is, in pixels.
  const isDrag = (event) => Math.abs(event.offsetX - press.x) > press.reach / 2;

  canvas.onpointerdown = (event) => {
    press = { x: event.offsetX, y: event.offsetY, reach: event.pointerType === "touch" ? 28 : 12, held: true };
    canvas.setPointerCapture(event.pointerId);
  };
  canvas.onpointermove = (event) => {
    brush.hidden = !(press?.held && isDrag(event));
    showTip(plot, press?.held ? null : plot.recordNear(event.offsetX, event.offsetY, 12), event);
    if (brush.hidden) return;
    brush.style.left = `${Math.min(event.offsetX, press.x)}px`;
    brush.style.width = `${Math.abs(event.offsetX - press.x)}px`;
  };
  canvas.onpointerup = (event) => {
    if (!press?.held) return;
    canvas.onpointerleave();
    if (!isDrag(event)) return;
    const orders = [press.x, event.offsetX].map((x) => Math.min(Math.max(plot.scales.orderAt(x), 0), plot.whole[1]));
    plot.zoom(Math.min(...orders), Math.max(...orders));
    press = null;
  };
  canvas.onpointerleave = canvas.onpointercancel = () => {
    if (press) press.held = false;
    byId("tip").hidden = brush.hidden = true;
  };
  // Selecting may scroll the page. Before the click that ends a tap, that would put something else under the finger.
  canvas.onclick = () => press && choose(plot.recordNear(press.x, press.y, press.reach));
}

function showTip({ run, canvas }, record, { offsetX, offsetY }) {
  const tip = byId("tip");
  tip.hidden = !record;
  if (!record) return;
  const score = record.score === null ? "" : `${run.scoreName}: ${run.score(record)}`;
  const remark = element("span", "", ...remarkOn(record)).textContent;
  tip.textContent = [run.label(record), record.parent.path, score, remark].filter(Boolean).join("\n");
  const [left, right] = offsetX < canvas.clientWidth / 2 ? [`${offsetX + 14}px`, "auto"] : ["auto", `${canvas.clientWidth - offsetX + 14}px`];
  Object.assign(tip.style, { top: `${offsetY}px`, left, right });
}

/** `leave()` is called for Enter. */
function listenToKeys(plot, choose, leave) {
  plot.canvas.onkeydown = (event) => {
    if (event.ctrlKey || event.metaKey || event.altKey) return;
    const { records, range, selected } = plot;
    const next = (among) => among.find(({ order }) => order > (selected?.order ?? range[0] - 1));
    const previous = (among) => among.findLast(({ order }) => order < (selected?.order ?? range[1] + 1));
    const findings = records.filter((record) => record.findings.length);
    const moveTo = (record) => record && choose(record);
    const action = {
      ArrowRight: () => moveTo(next(records)),
      ArrowLeft: () => moveTo(previous(records)),
      Home: () => moveTo(records[0]),
      End: () => moveTo(records.at(-1)),
      n: () => moveTo(next(findings)),
      p: () => moveTo(previous(findings)),
      "+": () => plot.zoomBy(1 / 2),
      "=": () => plot.zoomBy(1 / 2),
      "-": () => plot.zoomBy(2),
      Escape: () => (plot.isZoomed ? plot.zoom(...plot.whole) : choose(null)),
      Enter: leave,
    }[event.key.length === 1 ? event.key.toLowerCase() : event.key];
    if (!action) return;
    event.preventDefault();
    action();
  };
}
