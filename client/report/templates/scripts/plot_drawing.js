// One drawing of the plot: the axes, the steps, a point for each record, and the selection.

class Drawing {
  constructor(canvas, scales, run) {
    [canvas.width, canvas.height] = [canvas.clientWidth * devicePixelRatio, canvas.clientHeight * devicePixelRatio];
    Object.assign(this, { scales, run, pen: canvas.getContext("2d") });
    this.pen.scale(devicePixelRatio, devicePixelRatio);
    Object.assign(this.pen, { font: "11px system-ui, sans-serif", textBaseline: "middle" });
    this.#fill("panel", 0, 0, canvas.clientWidth, canvas.clientHeight);
  }

  axes() {
    const { scales, run } = this;
    const rule = (text, y, ink) => {
      this.#write(text, scales.left - 8, y, "right", ink);
      this.#fill(ink ?? "rule", scales.left, Math.round(y), scales.right - scales.left, 1);
    };
    this.#write(run.scoreName, 10, 8, "left");
    for (const power of scales.powerTicks) {
      if (10 ** power !== run.limit) rule(Math.abs(power) < 3 ? figure(10 ** power) : `1e${power}`, scales.heightOf(power));
    }
    if (run.limit) rule("allowance", scales.heightOf(Math.log10(run.limit)), "finding");
    rule("off the scale", scales.lanes.beyond);
    rule("exact", scales.lanes.exact);
    rule("no score", scales.lanes.none);
    this.#write("record", scales.left - 14, scales.lanes.none + LANE, "right");
    for (const order of scales.orderTicks) this.#write(order.toLocaleString("en"), scales.x(order), scales.lanes.none + LANE, "center");
  }

  /** A line where each step begins, with its number. Where steps are crowded, the later ones take the room. */
  steps() {
    const { scales, run, pen } = this;
    const top = scales.lanes.beyond - 20;
    let [taken, lastLine] = [scales.right + 16, Infinity];
    for (let order = scales.range[1]; order >= scales.range[0]; order--) {
      const begins = run.counters.some((counter) => run.records[order][counter] !== run.records[order - 1]?.[counter]);
      if (!begins && order > scales.range[0]) continue;
      const [text, x] = [run.when(run.records[order]), Math.round(scales.x(order - 0.5))];
      const fits = x + pen.measureText(text).width + 8 <= taken;
      if (begins && (fits || lastLine - x >= 20)) {
        this.#fill("faint", x, top, 1, scales.lanes.none + 6 - top);
        lastLine = x;
      }
      if (!fits) continue;
      this.#write(text, x + 4, top + 7, "left", "ink");
      taken = x;
    }
  }

  /** A band behind each of `records`. */
  bands(records) {
    const { scales, pen } = this;
    const [width, top] = [Math.max(scales.pitch, 2), scales.lanes.beyond - 6];
    Object.assign(pen, { fillStyle: colour("fine"), globalAlpha: 0.16 }).beginPath();
    for (const x of new Set(records.map(({ order }) => Math.round(scales.x(order) - width / 2)))) {
      pen.rect(x, top, Math.ceil(width), scales.lanes.none + 6 - top);
    }
    pen.fill();
    pen.globalAlpha = 1;
  }

  points(records, size, opacity = 1) {
    const { scales, pen } = this;
    pen.globalAlpha = opacity;
    for (const state in STATES) {
      pen.fillStyle = colour(state);
      for (const record of records) {
        if (record.state !== state) continue;
        if (record.atFault) this.#circle(record, 4.5).fill();
        else pen.fillRect(Math.round(scales.x(record.order) - size / 2), Math.round(scales.y(record) - size / 2), size, size);
      }
    }
    pen.globalAlpha = 1;
  }

  /** The number of each finding, beside its first record. */
  findingNumbers(records) {
    let last = { x: -Infinity };
    for (const record of records) {
      const text = record.findings.filter(({ isFirst }) => isFirst).map(({ number }) => number).join(",");
      const [x, y] = [this.scales.x(record.order) + 7, this.scales.y(record) - 8];
      if (!text || (x < last.x && Math.abs(y - last.y) < 11)) continue;
      Object.assign(this.pen, { textAlign: "left", strokeStyle: colour("panel"), lineWidth: 3 }).strokeText(text, x, y);
      this.#write(text, x, y, "left", "finding");
      last = { x: x + this.pen.measureText(text).width + 3, y };
    }
  }

  ring(record) {
    Object.assign(this.#circle(record, 8), { strokeStyle: colour("ink"), lineWidth: 1.5 }).stroke();
  }

  #circle(record, radius) {
    this.pen.beginPath();
    this.pen.arc(this.scales.x(record.order), this.scales.y(record), radius, 0, 2 * Math.PI);
    return this.pen;
  }

  #write(text, x, y, textAlign, ink = "faint") {
    Object.assign(this.pen, { textAlign, fillStyle: colour(ink) }).fillText(text, x, y);
  }

  #fill(ink, ...box) {
    Object.assign(this.pen, { fillStyle: colour(ink) }).fillRect(...box);
  }
}
