// A watch's plots: the loss, the gradient norm, and each module's norms, over the steps of the run.

(() => {
  const { steps, loss, gradient_norm, modules, events } = JSON.parse(byId("norms-data").textContent);
  const [WIDTH, HEIGHT, LEFT, RIGHT, TOP, BOTTOM] = [560, 190, 58, 14, 8, 20];
  const MOVES = { // By how many curves, and by how many points.
    ArrowUp: [-1, 0], ArrowDown: [1, 0], ArrowLeft: [0, -1], ArrowRight: [0, 1], Home: [0, -Infinity], End: [0, Infinity],
  };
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
    const attributes = { viewBox: `0 0 ${WIDTH} ${HEIGHT}`, role: "img", "aria-label": title, tabindex: 0, class: series.length > 1 ? "many" : "" };
    const plot = shape("svg", attributes, ...axes(scale), ...curves.map((curve) => curve.path));
    const reading = element("output", "");
    const drawn = curves.filter((curve) => curve.points.length);
    let chosen = { curve: drawn[0], point: drawn[0]?.points[0] };

    function choose(place) {
      if (!place?.curve) return;
      const { curve, point } = (chosen = place);
      plot.querySelector(".nearest")?.classList.remove("nearest");
      if (curves.length > 1) curve.path.classList.add("nearest");
      const value = `${figure(point.value, 4)} at step ${point.step.toLocaleString("en")}`;
      reading.textContent = [value, curve.name].filter(Boolean).join(" · ");
    }

    plot.addEventListener("pointermove", (event) =>
      choose(nearest(drawn, new DOMPoint(event.clientX, event.clientY).matrixTransform(plot.getScreenCTM().inverse()))));
    plot.addEventListener("focus", () => choose(chosen));
    plot.addEventListener("keydown", (event) => {
      if (!(event.key in MOVES) || !drawn.length) return;
      event.preventDefault();
      choose(moved(drawn, chosen, ...MOVES[event.key]));
    });
    return element("figure", "", element("figcaption", "", title), plot, reading);
  }

  function nearest(curves, { x, y }) {
    let best = { distance: Infinity };
    for (const curve of curves) {
      for (const point of curve.points) {
        const distance = Math.hypot(point.x - x, point.y - y);
        if (distance < best.distance) best = { distance, curve, point };
      }
    }
    return best;
  }

  function moved(curves, from, byCurves, byPoints) {
    const within = (list, position) => list[Math.max(0, Math.min(list.length - 1, position))];
    const curve = within(curves, curves.indexOf(from.curve) + byCurves);
    const alike = curve.points.findLastIndex((point) => point.step <= from.point.step);
    return { curve, point: within(curve.points, alike + byPoints) };
  }

  function draw() {
    const wanted = new RegExp(piecePattern(byId("norms-search").value.trim()), "i");
    const chosen = Object.entries(modules).filter(([name]) => wanted.test(name));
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
