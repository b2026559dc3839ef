// A watch's plots: the loss, the gradient norm, and each module's norms, over the steps of the run.

(() => {
  const { steps, loss, gradient_norm, modules, events } = JSON.parse(byId("norms-data").textContent);
  const [WIDTH, HEIGHT, LEFT, RIGHT, TOP, BOTTOM] = [560, 190, 58, 14, 8, 20];
  const lastStep = Math.max(1, steps.at(-1), ...events.map((event) => event.step));
  const across = (step) => LEFT + (step / lastStep) * (WIDTH - LEFT - RIGHT);

  function shape(tag, attributes, ...children) {
    const made = document.createElementNS("http://www.w3.org/2000/svg", tag);
    for (const [name, value] of Object.entries(attributes)) made.setAttribute(name, value);
    made.append(...children);
    return made;
  }

  /** Logarithmic if the values span more than a factor of 10. A 0 then lies on the lower edge. */
  function upwardScale(values) {
    const least = (numbers) => numbers.reduce((a, b) => Math.min(a, b), Infinity);
    const highest = values.length ? -least(values.map((value) => -value)) : 1;
    const lowest = values.length ? least(values) : 0;
    const smallest = least(values.filter((value) => value > 0));
    const isLog = lowest >= 0 && highest > 10 * smallest;
    const [warp, unwarp] = isLog ? [Math.log10, (power) => 10 ** power] : [Number, Number];
    const low = warp(isLog ? smallest : lowest);
    const span = warp(highest) - low || Math.abs(low) || 1;
    return {
      at: (value) => HEIGHT - BOTTOM - Math.max(0, (warp(value) - low) / span) * (HEIGHT - BOTTOM - TOP),
      ticks: [0, 1, 2, 3].map((third) => unwarp(low + (span * third) / 3)),
    };
  }

  function axes(scale) {
    const levels = scale.ticks.flatMap((value) => [
      shape("line", { class: "grid", x1: LEFT, x2: WIDTH - RIGHT, y1: scale.at(value), y2: scale.at(value) }),
      shape("text", { x: LEFT - 6, y: scale.at(value) + 4, "text-anchor": "end" }, figure(value)),
    ]);
    const marked = [...new Set([0, 1, 2, 3, 4].map((quarter) => Math.round((lastStep * quarter) / 4)))];
    const labels = marked.map((step) => {
      const place = { x: across(step), y: HEIGHT - 4, "text-anchor": step === lastStep ? "end" : "middle" };
      return shape("text", place, step ? step.toLocaleString("en") : "step 0");
    });
    const marks = events.map(({ step }) =>
      shape("line", { class: "event", x1: across(step), x2: across(step), y1: TOP, y2: HEIGHT - BOTTOM }));
    return [...levels, ...labels, ...marks];
  }

  /** `series` holds pairs of a name and values. NaN and Inf come as strings, and the events mark them. */
  function chart(title, series) {
    const scale = upwardScale(series.flatMap(([, values]) => values.filter(Number.isFinite)));
    const curves = series.map(([name, values]) => {
      const points = values.flatMap((value, column) =>
        Number.isFinite(value) ? [{ step: steps[column], value, x: across(steps[column]), y: scale.at(value) }] : []);
      const line = points.map(({ x, y }) => `${x.toFixed(1)},${y.toFixed(1)}`);
      return { name, points, path: shape("path", { d: line.length ? `M${line[0]}L${line.join(" ")}` : "" }) };
    });
    const attributes = { viewBox: `0 0 ${WIDTH} ${HEIGHT}`, role: "img", "aria-label": title, class: series.length > 1 ? "many" : "" };
    const plot = shape("svg", attributes, ...axes(scale), ...curves.map((curve) => curve.path));
    const reading = element("output", "");
    plot.addEventListener("pointermove", (event) => pointAt(event, plot, curves, reading));
    return element("figure", "", element("figcaption", "", title), plot, reading);
  }

  function pointAt(event, plot, curves, reading) {
    const { x, y } = new DOMPoint(event.clientX, event.clientY).matrixTransform(plot.getScreenCTM().inverse());
    let nearest = { distance: Infinity };
    for (const curve of curves) {
      for (const point of curve.points) {
        const distance = Math.hypot(point.x - x, point.y - y);
        if (distance < nearest.distance) nearest = { distance, curve, point };
      }
    }
    if (!nearest.curve) return;
    plot.querySelector(".nearest")?.classList.remove("nearest");
    if (curves.length > 1) nearest.curve.path.classList.add("nearest");
    const value = `${figure(nearest.point.value, 4)} at step ${nearest.point.step.toLocaleString("en")}`;
    reading.textContent = [value, nearest.curve.name].filter(Boolean).join(" · ");
  }

  function draw() {
    const wanted = byId("norms-search").value.trim().toLowerCase();
    const chosen = Object.entries(modules).filter(([name]) => name.toLowerCase().includes(wanted));
    byId("norms-matches").textContent = count(chosen.length, "module");
    byId("curves").replaceChildren(
      chart("Loss", [["", loss]]),
      chart("Gradient norm", [["", gradient_norm]]),
      chart("Gradients by module", chosen.map(([name, norms]) => [name, norms.gradient])),
      chart("Weights by module", chosen.map(([name, norms]) => [name, norms.weight])),
    );
  }

  byId("norms-search").addEventListener("input", draw);
  draw();
})();
