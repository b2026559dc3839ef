// The plot of each record's score over execution order: what is in view, and what is selected.

const FEWEST_IN_VIEW = 5;

class Plot {
  canvas = byId("plot");
  records = [];
  selected = null;

  constructor(run) {
    Object.assign(this, { run, powers: powersOf(run), whole: [0, run.records.length - 1] });
    this.range = this.whole;
    byId("whole").onclick = () => {
      this.zoom(...this.whole);
      this.canvas.focus({ preventScroll: true });
    };
    new ResizeObserver(() => this.#draw()).observe(byId("chart"));
    matchMedia("screen and (prefers-color-scheme: dark)").onchange = () => this.#draw();
  }

  get scales() {
    return new Scales(this.canvas, this.range, this.powers);
  }

  get isZoomed() {
    return this.range[0] > 0 || this.range[1] < this.whole[1];
  }

  get inView() {
    return this.records.filter(({ order }) => order >= this.range[0] && order <= this.range[1]);
  }

  /** Plots `records` and marks `selected`, a record, a module or null. A zoomed plot moves to the selection. */
  show(records, selected) {
    Object.assign(this, { records, selected });
    const marked = this.#marked(records);
    if (marked.length && !this.#marked(this.inView).length) this.#centre(marked[0].order, this.range[1] - this.range[0]);
    else this.#draw();
  }

  zoom(first, last) {
    this.#centre((first + last) / 2, last - first);
  }

  /** Multiplies the number of records in view, around the selection. */
  zoomBy(factor) {
    const [first, last] = this.range;
    this.#centre(this.#marked(this.inView)[0]?.order ?? (first + last) / 2, (last - first) * factor);
  }

  /** The record nearest to a point of the canvas, within `reach` pixels. Any part of a finding's dot counts. */
  recordNear(x, y, reach) {
    const scales = this.scales;
    let [nearest, least] = [null, reach];
    for (const record of this.inView) {
      const distance = Math.hypot(scales.x(record.order) - x, scales.y(record) - y) - (record.atFault * reach) / 3;
      if (distance < least) [nearest, least] = [record, distance];
    }
    return nearest;
  }

  #centre(middle, span) {
    span = Math.min(Math.max(Math.round(span), FEWEST_IN_VIEW - 1), this.whole[1]);
    const first = Math.min(Math.max(Math.round(middle - span / 2), 0), this.whole[1] - span);
    this.range = [first, first + span];
    this.#draw();
  }

  #marked(records) {
    const { selected } = this;
    return selected ? records.filter((record) => record === selected || isInside(record, selected)) : [];
  }

  #draw() {
    const drawing = new Drawing(this.canvas, this.scales, this.run);
    const shown = this.inView;
    const marked = this.#marked(shown);
    const density = shown.length / this.canvas.clientWidth;
    const size = density > 4 ? 2 : density > 0.4 ? 3 : 4;
    const isModule = this.selected instanceof Module && this.selected !== this.run.root;
    if (isModule) drawing.bands(marked);
    drawing.axes();
    if (this.run.counters.length) drawing.steps();
    drawing.points(shown, size, isModule ? 0.3 : 1);
    if (isModule) drawing.points(marked, size + 1);
    drawing.findingNumbers(shown);
    if (marked[0] === this.selected) drawing.ring(this.selected);
    byId("whole").hidden = !this.isZoomed;
  }
}
